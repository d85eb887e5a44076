import contextlib
import os
import subprocess
import sys
import warnings

import pytest
import torch

import deltakern
import oracles
from deltakern.torch import causal_conv1d, delta_rule
from oracles import assert_close, random, rule_inputs


def run_python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@contextlib.contextmanager
def registered(run, backend="cpu", supports=None):
    deltakern.register_kernel("delta_rule", "mine", run, backend=backend, supports=supports)
    try:
        yield
    finally:
        deltakern.unregister_kernel("delta_rule", "mine")


def fail_to_launch(arguments):
    raise deltakern.LaunchError("out of registers")


def test_the_package_imports_no_framework_and_reads_the_environment():
    code = (
        "import sys, deltakern as d;"
        "print(d.status().requested, d.get_strict(), d.get_profiling(), d.get_num_threads(),"
        " [m for m in ('torch', 'jax', 'numpy') if m in sys.modules])"
    )
    variables = {"BACKEND": "Reference", "STRICT": "1", "PROFILE": "1", "NUM_THREADS": "3"}
    environment = {f"DELTAKERN_{name}": value for name, value in variables.items()}
    assert run_python(code, **environment) == "reference True True 3 []"


def test_status_gives_a_reason_for_every_back_end():
    status = deltakern.status()
    assert list(status.backends) == ["reference", "cpu", "cuda", "webgpu"]
    assert status.backends["cpu"].available
    assert all(backend.reason for backend in status.backends.values())
    assert deltakern.__version__.count(".") == 2


def test_use_backend_as_a_context_and_as_a_call(launches):
    before = deltakern.status().requested
    with deltakern.use_backend("REFERENCE"):
        assert not deltakern.status().backends["cpu"].active
        delta_rule(**rule_inputs("cpu"))
        deltakern.use_backend("cpu")
        assert deltakern.status().requested == "cpu"
    assert deltakern.status().requested == before
    assert launches("delta_rule") == {"reference": 1}


def test_an_unknown_back_end_lists_the_valid_ones():
    before = deltakern.status().requested
    with pytest.raises(ValueError, match=r"auto.*reference.*cpu.*cuda.*tpu"):
        deltakern.use_backend("tpu")
    assert deltakern.status().requested == before


def test_tensors_never_move_to_another_back_end():
    with deltakern.use_backend("cuda"), pytest.raises(RuntimeError, match="cpu"):
        delta_rule(**rule_inputs("cpu"))


@pytest.mark.parametrize(
    ("name", "value"),
    [("strict", True), ("invariant", True), ("profiling", True), ("num_threads", 5)],
)
def test_settings_are_undone_and_checked(name, value):
    get, change = getattr(deltakern, f"get_{name}"), getattr(deltakern, f"set_{name}")
    before = get()
    with change(value):
        assert get() == value
    assert get() == before
    with pytest.raises(TypeError, match="expected"):
        change("1")


def test_explain_names_the_kernel_that_runs_and_runs_nothing(device, launches):
    inputs = rule_inputs(device, dtype=torch.bfloat16, tokens=70, sizes=(1, 2, 128, 128))
    state = torch.zeros(2, 2, 128, 128, device=device)
    plan = deltakern.explain(delta_rule, **inputs, initial_state=state, final_state=state)
    assert not state.any()
    assert launches("delta_rule") == {}
    delta_rule(**inputs, initial_state=state, final_state=state)
    assert (plan.op, launches("delta_rule")) == ("delta_rule", {plan.kernel: 1})
    assert sum(kernel.dispatch_ns for kernel in deltakern.kernels()) > 0


def test_explain_needs_an_op():
    with pytest.raises(ValueError, match="function: expected"):
        deltakern.explain(len, [])


def test_counters_are_off_by_default_and_can_be_reset(launches):
    x, weight = random("cpu", 1, 5, 8), random("cpu", 8, 4)
    with deltakern.set_profiling(False):
        causal_conv1d(x, weight)
    causal_conv1d(x, weight, kernel="reference")
    assert launches("causal_conv") == {"reference": 1}
    deltakern.reset_counters()
    assert launches("causal_conv") == {}


def test_invariant_mode_gives_a_sequence_the_same_bits_in_any_batch(device):
    inputs = rule_inputs(device, dtype=torch.bfloat16, batch=3, tokens=130, sizes=(1, 2, 128, 128))
    with deltakern.set_invariant(True):
        o, state = delta_rule(**inputs)
        alone = delta_rule(**{name: tensor[1:2] for name, tensor in inputs.items()})
    assert torch.equal(o[1:2], alone[0])
    assert torch.equal(state[1:2], alone[1])


def test_a_python_kernel_gets_the_callers_tensors(device, launches):
    inputs, seen = rule_inputs(device), {}

    def run(arguments):
        seen.update(arguments)
        arguments["out"].fill_(7)

    with registered(run, backend=device):
        assert deltakern.kernels("delta_rule")[0].name == "mine"
        o, _ = delta_rule(**inputs, scale=0.5, final_state=False)
        assert launches("delta_rule") == {"mine": 1}
    assert (o == 7).all()
    assert seen["q"] is inputs["q"]
    assert (seen["scale"], seen["final_state"], seen["state_layout"]) == (0.5, None, "kv")
    assert "mine" not in [kernel.name for kernel in deltakern.kernels()]


def test_a_python_kernel_may_call_a_built_in_one():
    inputs = rule_inputs("cpu")
    with registered(lambda arguments: delta_rule(**arguments | {"kernel": "reference"})):
        o, state = delta_rule(**inputs)
    assert_close(o, oracles.rule(**inputs)[0])
    assert_close(state, oracles.rule(**inputs)[1])


def test_a_python_kernel_that_declines():
    inputs = rule_inputs("cpu")
    with registered(fail_to_launch, supports=lambda arguments: "needs: K = 32"):
        assert deltakern.explain(delta_rule, **inputs).declined["mine"] == "needs: K = 32"
        assert_close(delta_rule(**inputs)[0], oracles.rule(**inputs)[0])
        with pytest.raises(deltakern.UnsupportedError, match="K = 32"):
            delta_rule(**inputs, kernel="mine")


@pytest.mark.parametrize("where", ["run", "supports"])
def test_a_python_kernels_exception_reaches_the_caller(where):
    def fail(arguments):
        raise KeyError("mine")

    state = torch.zeros(2, 4, 16, 24)
    functions = {"run": print, where: fail}
    with registered(**functions), pytest.raises(KeyError, match="mine"):
        delta_rule(**rule_inputs("cpu"), initial_state=state, final_state=state)
    assert not state.any()


def test_a_disabled_python_kernels_exception_changes_nothing():
    def supports(arguments):
        if arguments["initial_state"] is not None:
            raise KeyError("mine")

    inputs, state = rule_inputs("cpu", tokens=1), torch.zeros(2, 4, 16, 24)
    with registered(fail_to_launch, supports=supports):
        with pytest.warns(deltakern.FallbackWarning):
            delta_rule(**inputs)
        for _ in range(100):  # Calls that need no workspace may go unplanned.
            delta_rule(**inputs)
        with pytest.raises(KeyError, match="mine"):
            delta_rule(**inputs, initial_state=state, final_state=state)
    assert not state.any()


def test_a_failed_launch_warns_once_and_advances_the_state_once():
    inputs, state = rule_inputs("cpu"), random("cpu", 2, 4, 16, 24)
    expected = oracles.rule(**inputs, initial_state=state)[1]
    with registered(fail_to_launch):
        with pytest.warns(deltakern.FallbackWarning, match="out of registers") as caught:
            delta_rule(**inputs, initial_state=state, final_state=state)
        assert [warning.filename for warning in caught] == [__file__]
        assert "out of registers" in deltakern.status().unavailable_kernels["delta_rule.mine"]
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            delta_rule(**inputs)
        deltakern.reset_fallbacks()
        assert "delta_rule.mine" not in deltakern.status().unavailable_kernels
    assert_close(state, expected)


def test_autograd_sees_a_write_whose_warning_is_raised():
    state = random("cpu", 2, 4, 16, 24)
    loss = (torch.ones_like(state, requires_grad=True) * state).sum()
    with registered(fail_to_launch), warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(deltakern.FallbackWarning):
            delta_rule(**rule_inputs("cpu"), initial_state=state, final_state=state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_strict_mode_raises_in_place_of_the_warning():
    state = torch.zeros(2, 4, 16, 24)
    with (
        registered(fail_to_launch),
        deltakern.set_strict(True),
        pytest.raises(deltakern.FallbackError, match="out of registers"),
    ):
        delta_rule(**rule_inputs("cpu"), initial_state=state, final_state=state)
    assert not state.any()


def test_bad_registrations():
    with pytest.raises(ValueError, match="op: expected"):
        deltakern.register_kernel("attention", "mine", print, backend="cpu")
    with pytest.raises(ValueError, match="name: expected"):
        deltakern.register_kernel("delta_rule", "reference", print, backend="cpu")
    with pytest.raises(TypeError, match="run: expected"):
        deltakern.register_kernel("delta_rule", "mine", None, backend="cpu")
    with pytest.raises(ValueError, match="name: expected"):
        deltakern.unregister_kernel("delta_rule", "mine")
    with pytest.raises(ValueError, match="op: expected"):
        deltakern.kernels("attention")
