"""Runs the linear-attention layers of transformers' models on deltakern."""

from deltakern.transformers._patch import MODELS, patch, unpatch

__all__ = ["MODELS", "patch", "unpatch"]
