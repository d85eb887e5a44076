"""`deltakern info`: what this installation can run. It imports no framework."""

import argparse

import deltakern
from deltakern.cli import devices
from deltakern.cli.tables import Table


def run(_options: argparse.Namespace) -> int:
    """Prints the version, the back ends, and each op's kernels, best first."""
    devices.start_webgpu()
    status = deltakern.status()
    backends = Table(["Back end", "Status", "Detail"])
    for backend in status.backends.values():
        state = "active" if backend.active else "available" if backend.available else "unavailable"
        backends.add(backend.name, state, backend.reason)
    kernels = Table(["Op", "Kernel, best first", "Back end", "Status"])
    for kernel in deltakern.kernels():
        state = f"unavailable: {kernel.unavailable}" if kernel.unavailable else "available"
        kernels.add(kernel.op, kernel.name, kernel.backend, state)
    strict = "on" if deltakern.get_strict() else "off"
    print(f"deltakern {deltakern.__version__}")
    print(f"Requested back end: {status.requested}. Strict mode: {strict}.")
    print(f"\n{backends.text()}\n\n{kernels.text()}")
    return 0
