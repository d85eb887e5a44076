"""Runs the linear-attention layers of transformers' models on deltakern."""

from deltakern import _extras

_extras.require(__name__, "transformers", "torch", "transformers")

from deltakern.transformers._patch import MODELS, patch, unpatch

__all__ = ["MODELS", "patch", "unpatch"]
