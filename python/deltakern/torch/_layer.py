"""A whole Gated DeltaNet layer: the projections around the mixer."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from deltakern import _native
from deltakern.torch._affine_linear import AffineLinear
from deltakern.torch._mixer import gated_delta_mixer
from deltakern.torch._operation import any_requires_grad, is_eager
from deltakern.torch._output_product import OutputProduct
from deltakern.torch._stacking import Products, own_tensors, stack
from deltakern.torch._state import MixerState

Format = tuple[int, int]  # Bits and group size

_INPUTS = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")
_PROJECTIONS = (*_INPUTS, "out_proj")


class _Weight(nn.Module):
    """Gives a weight that the mixer reads the name that checkpoints have for it."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)


class _Plan:
    """How the projections run while their tensors stay in `places`, which it keeps alive."""

    def __init__(self, modules: list[Any], places: object) -> None:
        self.places = places
        self.inputs, self.output = Products(modules[:-1]), OutputProduct(modules[-1])
        self._alive = [tensor.detach() for tensor in own_tensors(modules[-1:]) or ()]


class GatedDeltaLayer(nn.Module):
    """Qwen3.5's linear-attention layer, with the parameters that transformers gives it.

        y = out_proj(mixer(in_proj_qkv(x), in_proj_z(x), in_proj_a(x), in_proj_b(x)))

    Args:
        hidden_size, key_heads, value_heads, key_dim, value_dim, conv_width: H, Hk, Hv, K, V and W.
        eps, qk_eps: As in `gated_delta_mixer`.
        quantization: (bits, group_size) of every projection, or of some by name. Those are
            `AffineLinear`s and the rest `nn.Linear`s. A layer with any starts frozen.
        constant_weights: As in `affine_matmul`, for the quantised projections.
        device, dtype: Of the weights, or of their scales.
    """

    in_proj_qkv: nn.Module
    in_proj_z: nn.Module
    in_proj_a: nn.Module
    in_proj_b: nn.Module
    out_proj: nn.Module

    def __init__(
        self,
        hidden_size: int,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        conv_width: int = 4,
        *,
        eps: float = 1e-6,
        qk_eps: float | None = None,
        quantization: Format | Mapping[str, Format] | None = None,
        constant_weights: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = (key_heads, value_heads, key_dim, value_dim, conv_width)
        channels = MixerState.zeros(0, *sizes, device="meta").history.shape[1]  # It checks them.
        if hidden_size < 1:
            raise ValueError(f"layer: hidden_size: expected 1 or more, got {hidden_size}")
        self.hidden_size = hidden_size
        self.key_heads, self.value_heads, self.key_dim, self.value_dim, self.conv_width = sizes
        self.eps, self.qk_eps, self.constant_weights = eps, qk_eps, constant_weights

        place: dict[str, Any] = {"device": device, "dtype": dtype}
        formats, values = _formats(quantization), value_heads * value_dim
        shapes = [(hidden_size, rows) for rows in (channels, values, value_heads, value_heads)]
        for name, shape in zip(_PROJECTIONS, [*shapes, (values, hidden_size)], strict=True):
            self.add_module(name, _projection(name, shape, formats.get(name), place))
        bound = conv_width**-0.5
        self.conv1d = _Weight(torch.empty(channels, 1, conv_width, **place).uniform_(-bound, bound))
        self.norm = _Weight(torch.ones(value_dim, **place))
        self.A_log = nn.Parameter(torch.empty(value_heads, **place).uniform_(1, 16).log_())
        # The inverse of softplus, at steps between 0.001 and 0.1: heads start with long memories.
        steps = 10 ** torch.empty(value_heads, **place).uniform_(-3, -1)
        self.dt_bias = nn.Parameter(steps.expm1().log())
        self.requires_grad_(not formats)
        self.stack_projections()

    @classmethod
    def load(
        cls,
        directory: str | os.PathLike[str],
        index: int,
        *,
        qk_eps: float | None = None,
        constant_weights: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> "GatedDeltaLayer":
        """Reads `layers.<index>.linear_attn` of a model that transformers or MLX saved.

        Without `dtype`, each tensor keeps its own. An error names the tensor at fault.
        """
        arguments, stored = _native.read_layer(os.fsencode(directory), index)
        layer = cls(**arguments, qk_eps=qk_eps, constant_weights=constant_weights, device="meta")
        tensors = {}
        for name, (kind, shape, data) in stored.items():
            tensor = torch.frombuffer(data, dtype=getattr(torch, kind)).view(shape)
            wanted = dtype if tensor.is_floating_point() else None
            tensors[name] = tensor.to(device or torch.get_default_device(), wanted, copy=True)
        tensors["conv1d.weight"].unsqueeze_(1)
        layer.load_state_dict(tensors, assign=True)
        layer.stack_projections()
        return layer

    def make_state(self, batch: int = 1, **options: Any) -> MixerState:
        """A state or pool that fits the layer. The options are those of `MixerState.zeros`."""
        weight = self.conv1d.weight
        sizes = (self.key_heads, self.value_heads, self.key_dim, self.value_dim, self.conv_width)
        place: dict[str, Any] = {"device": weight.device, "dtype": weight.dtype}
        return MixerState.zeros(batch, *sizes, **place | options)

    def stack_projections(self) -> None:
        """Lays the input projections side by side, so that inference runs them as one product.

        Making, loading, moving and copying a layer all do this. Call it after you replace a weight.
        """
        self._plan: _Plan | None = None
        stack([getattr(self, name) for name in _INPUTS])

    def forward(self, x: Tensor, state: MixerState | None = None, **options: Any) -> Tensor:
        """Takes and returns [B, T, H].

        `state` is advanced in place. The options go to `gated_delta_mixer`: `cu_seqlens`, slots,
        `rejected`, checkpoints, `error_flag` and `kernel`.
        """
        if not isinstance(x, Tensor):
            raise TypeError(f"layer: x: expected a tensor, got {type(x).__name__}")
        if x.ndim != 3 or x.shape[2] != self.hidden_size:
            raise ValueError(
                f"layer: x: expected shape [B, T, H] = [any, any, {self.hidden_size}], "
                f"got {list(x.shape)}"
            )
        if "out" in options:
            raise TypeError("layer: out: expected no such argument, got one")
        trains = is_grad_enabled() and any_requires_grad((x, *self.parameters()))
        plan = None if trains and state is None else self._current_plan()
        if plan is None or trains:
            qkv, z, a, b = (getattr(self, name)(x) for name in _INPUTS)
        else:
            qkv, z, a, b = plan.inputs(x, self.constant_weights)
        if plan is not None:
            reserved = plan.output.reserve(z, rehearses=state is not None)
        mixed = gated_delta_mixer(
            qkv,
            z.unflatten(2, (self.value_heads, self.value_dim)),
            a,
            b,
            self.conv1d.weight.squeeze(1),
            self.A_log,
            self.dt_bias,
            self.norm.weight,
            key_heads=self.key_heads,
            eps=self.eps,
            qk_eps=self.qk_eps,
            state=state,
            **options,
        )
        if plan is None:
            y: Tensor = self.out_proj(mixed.flatten(2))
            return y
        batch, tokens, width = z.shape
        y = plan.output(mixed.view(batch * tokens, width), reserved, self.constant_weights)
        return y.view(batch, tokens, y.shape[1])

    def extra_repr(self) -> str:
        names = ("key_heads", "value_heads", "key_dim", "value_dim", "conv_width", "eps")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _current_plan(self) -> _Plan | None:
        """None if the modules themselves have to be called."""
        if not is_eager():
            return None
        modules = [self._modules[name] for name in _PROJECTIONS]
        tensors = own_tensors(modules)
        if tensors is None:
            return None
        places = (modules[-1], [(tensor.data_ptr(), tensor.stride()) for tensor in tensors])
        if self._plan is None or self._plan.places != places:
            self._plan = _Plan(modules, places)
        return self._plan

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "GatedDeltaLayer":
        self._plan = None
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.stack_projections()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_plan": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.stack_projections()


def _formats(quantization: Format | Mapping[str, Format] | None) -> Mapping[str, Format]:
    if not isinstance(quantization, Mapping):
        return {} if quantization is None else dict.fromkeys(_PROJECTIONS, quantization)
    for name in quantization:
        if name not in _PROJECTIONS:
            raise ValueError(
                f"layer: quantization: expected names among {', '.join(_PROJECTIONS)}, got {name!r}"
            )
    return quantization


def _projection(
    name: str, shape: tuple[int, int], chosen: Format | None, place: Mapping[str, Any]
) -> nn.Module:
    if chosen is None:
        return nn.Linear(*shape, bias=False, **place)
    if not isinstance(chosen, tuple | list) or len(chosen) != 2:
        raise TypeError(f"layer: quantization: expected (bits, group_size), got {chosen!r}")
    try:
        return AffineLinear(*shape, *chosen, **place)
    except ValueError as error:
        raise ValueError(f"layer: {name}.{error}") from None
