import runpy
from pathlib import Path

import jax_cases  # noqa: F401  It gives JAX four CPU devices.

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_jax.py"


def test_the_model_learns_on_every_device_and_writes(jax_device, launches, capsys):
    platform = "cpu" if jax_device.platform == "cpu" else "cuda"
    main = runpy.run_path(str(EXAMPLE))["main"]
    losses = main(["--steps", "12", "--length", "64", "--layers", "1", "--device", platform])
    assert losses[-1] < losses[0] - 1
    assert launches("delta_rule_backward")
    assert launches("mixer")
    assert "The class " in capsys.readouterr().out
