"""Tells the extension where the `wgpu` package keeps wgpu-native, and loads neither."""

import os
import sys
from importlib.machinery import PathFinder

from deltakern import _native


def announce() -> None:
    spec = PathFinder.find_spec("wgpu")
    if spec is not None and spec.submodule_search_locations:
        name = "libwgpu_native-release." + ("dylib" if sys.platform == "darwin" else "so")
        path = os.path.join(spec.submodule_search_locations[0], "resources", name)
        _native.webgpu_set_library(os.fsencode(path))
