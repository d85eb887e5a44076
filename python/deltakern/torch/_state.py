"""What a layer remembers between calls."""

import copy
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor

from deltakern._mixer_checks import state_shapes
from deltakern._spellings import POOL_SPELLINGS
from deltakern.torch._causal_conv import causal_conv1d
from deltakern.torch._delta_rule import delta_rule
from deltakern.torch._operation import Operation

_COMMIT = Operation(
    "mixer_commit",
    inputs="state read_slots write_slots rejected",
    options="bool decay_per_channel, str state_layout, str head_order, int first_valid_slot",
    results=dict.fromkeys(("recurrent", "history", "journal")),
    advances={"state": "recurrent"},
)
_COMMIT.spellings = POOL_SPELLINGS

_ROW_ARGUMENTS = ("cu_seqlens", "read_slots", "write_slots", "fresh")
_LARGEST_OFFSET = 2**63 - 1  # It is stored as an int64.


class StateConfig(TypedDict):
    batch: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    dtype: torch.dtype
    state_dtype: torch.dtype
    device: torch.device
    journal_length: int
    state_layout: Literal["kv", "vk"]
    head_order: Literal["grouped", "tiled"]
    decay_per_channel: bool


def offset_after(op: str, offset: int | None, tokens: object) -> int | None:
    """`tokens` is the call's [B, T, ...] tensor, or None if its rows may come to differ."""
    if offset is None or not isinstance(tokens, Tensor) or tokens.ndim < 2:
        return None  # The op refuses what is not such a tensor.
    after = offset + tokens.shape[1]
    if after > _LARGEST_OFFSET:
        raise ValueError(
            f"{op}: offset: expected a count that does not overflow, got {offset} and "
            f"{tokens.shape[1]} more tokens"
        )
    return after


def _copy_all(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    """Takes the memory that any of the copies needs before the first of them writes."""
    ready = {}
    for name, target in targets.items():
        source = sources[name].detach()
        direct = source.device == target.device or (
            source.dtype == target.dtype and source.is_contiguous() and target.is_contiguous()
        )
        ready[name] = source if direct else source.to(target.dtype).to(target.device)
    for name, target in targets.items():
        target.copy_(ready[name])


@dataclass(eq=False)
class MixerState:
    """The states of N sequences, or a pool of N slots. Its tensors never move.

    `zeros` makes one. The constructor wraps tensors that exist, and copies nothing.

    Attributes:
        recurrent: [N, Hv, K, V], or [N, Hv, V, K] with `state_layout="vk"`.
        history: [N, C, S]: the convolution's last S >= W - 1 inputs, newest last.
        journal: [N, Hk, L, width] or None: up to L tokens that those two do not include yet.
        head_order, decay_per_channel: Of the calls that write the journal.
        offset: The tokens that each row has seen. It becomes None once rows may differ, as with
            `cu_seqlens`, slots or a roll-back. Replays of a CUDA graph do not advance it.
    """

    recurrent: Tensor
    history: Tensor
    journal: Tensor | None = None
    _: KW_ONLY
    state_layout: Literal["kv", "vk"] = "kv"
    head_order: Literal["grouped", "tiled"] = "grouped"
    decay_per_channel: bool = False
    offset: int | None = 0

    def __post_init__(self) -> None:
        """The ops check the sizes."""
        for name, axes in (("recurrent", 4), ("history", 3)):
            tensor = getattr(self, name)
            if not isinstance(tensor, Tensor):
                raise TypeError(f"state: {name}: expected a tensor, got {type(tensor).__name__}")
            if tensor.ndim != axes:
                raise ValueError(f"state: {name}: expected {axes} axes, got {tensor.ndim}")
        if self.state_layout not in ("kv", "vk"):
            raise ValueError(
                f"state: state_layout: expected one of 'kv', 'vk', got {self.state_layout!r}"
            )

    @classmethod
    def zeros(
        cls,
        batch: int,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        conv_width: int = 4,
        *,
        dtype: torch.dtype = torch.float32,
        state_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        journal_length: int = 0,
        state_layout: Literal["kv", "vk"] = "kv",
        head_order: Literal["grouped", "tiled"] = "grouped",
        decay_per_channel: bool = False,
    ) -> "MixerState":
        """A state that has seen nothing.

        Args:
            batch: N.
            key_heads, value_heads, key_dim, value_dim, conv_width: Hk, Hv, K, V and W.
            dtype: The history's, best that of the inputs.
            state_dtype: The recurrent state's. None is float32, or float64 if `dtype` is.
            journal_length: L, the most tokens that can be taken back. 0 is no journal.
            device, state_layout, head_order, decay_per_channel: Of the calls to come.
        """
        sizes = (key_heads, value_heads, key_dim, value_dim, conv_width)
        recurrent, history, journal = state_shapes(
            batch, sizes, journal_length, state_layout, decay_per_channel
        )
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        return cls(
            torch.zeros(recurrent, dtype=state_dtype or wide, device=device),
            torch.zeros(history, dtype=dtype, device=device),
            torch.zeros(journal, dtype=wide, device=device) if journal_length else None,
            state_layout=state_layout,
            head_order=head_order,
            decay_per_channel=decay_per_channel,
        )

    @property
    def config(self) -> StateConfig:
        """The arguments of `zeros` that make a state like this one."""
        batch, value_heads, key_dim, value_dim = self._stored()["recurrent"].shape
        _, channels, columns = self.history.shape
        keys = channels - value_heads * value_dim
        if keys <= 0 or key_dim == 0 or keys % (2 * key_dim):
            raise ValueError(
                f"config: history: expected 2 Hk K + Hv V channels with K = {key_dim} and "
                f"Hv V = {value_heads * value_dim}, got {channels}"
            )
        return StateConfig(
            batch=batch,
            key_heads=keys // (2 * key_dim),
            value_heads=value_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            conv_width=columns + 1,
            dtype=self.history.dtype,
            state_dtype=self.recurrent.dtype,
            device=self.recurrent.device,
            journal_length=0 if self.journal is None else self.journal.shape[2],
            state_layout=self.state_layout,
            head_order=self.head_order,
            decay_per_channel=self.decay_per_channel,
        )

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Returns the y of `causal_conv1d`, and advances the history alone."""
        self._refuse_journal("convolve")
        history = self.history
        return causal_conv1d(
            x, weight, bias, initial_state=history, final_state=history, **options
        )[0]

    def execute(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor | None = None,
        beta: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Returns the o of `delta_rule`, and advances the recurrent state and the offset."""
        self._refuse_journal("execute")
        states: dict[str, Any] = dict.fromkeys(("initial_state", "final_state"), self.recurrent)
        together = all(options.get(name) is None for name in _ROW_ARGUMENTS)
        offset = offset_after("execute", self.offset, q if together else None)
        o, _ = delta_rule(q, k, v, g, beta, state_layout=self.state_layout, **states, **options)
        self.offset = offset
        return o

    def commit(
        self,
        rejected: Tensor | None = None,
        *,
        read_slots: Tensor | None = None,
        write_slots: Tensor | None = None,
        first_valid_slot: int = 0,
        error_flag: Tensor | None = None,
        kernel: str | None = None,
    ) -> None:
        """Applies the journal, less the `rejected` newest tokens, and empties it.

        The arguments are those of `gated_delta_mixer`. Without slots, every row is committed. A
        write slot of its own forks a sequence.
        """
        inputs = (self.recurrent, read_slots, write_slots, rejected)
        options = (self.decay_per_channel, self.state_layout, self.head_order, first_valid_slot)
        given = (self.recurrent, self.history, self.journal, error_flag)
        with torch.no_grad():
            _COMMIT.call(inputs, options, (False,) * 3, given, kernel)
        if rejected is not None:
            self.offset = None

    def detach(self) -> None:
        """Keeps later gradients from flowing back into earlier calls."""
        for name, tensor in self._tensors().items():
            if tensor.requires_grad:
                setattr(self, name, tensor.detach())

    def reset(self) -> None:
        """Forgets every token."""
        self.detach()
        for tensor in self._tensors().values():
            tensor.zero_()
        self.offset = 0

    def copy(self) -> "MixerState":
        """A snapshot, with memory of its own and no gradient."""
        snapshot = copy.copy(self)
        for name, tensor in self._tensors().items():
            setattr(snapshot, name, tensor.detach().clone())
        return snapshot

    def restore(self, snapshot: "MixerState") -> None:
        """Takes the contents of a state that may differ from this one in its device alone."""
        if not isinstance(snapshot, MixerState):
            raise TypeError(f"restore: expected a MixerState, got {type(snapshot).__name__}")
        theirs = snapshot._outline()
        for name, ours in self._outline().items():
            if theirs[name] != ours:
                raise ValueError(f"restore: {name}: expected {ours}, got {theirs[name]}")
        self.detach()
        _copy_all(self._tensors(), snapshot._tensors())
        self.offset = snapshot.offset

    def state_dict(self) -> dict[str, Tensor]:
        """Dense copies with the journal applied, as safetensors takes them.

        They are "recurrent", always [N, Hv, K, V], "history", and "offset" unless it is None.
        """
        whole = self.copy()
        if whole.journal is not None:
            whole.commit()
        tensors = {name: x.contiguous() for name, x in whole._stored().items()}
        if self.offset is not None:
            tensors["offset"] = torch.tensor(self.offset, device="cpu")
        return tensors

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes what `state_dict` gave, from any device and floating dtype."""
        for name, own in self._stored().items():
            given = tensors.get(name)
            prefix = f"load_state_dict: {name}: expected"
            if not isinstance(given, Tensor) or not given.is_floating_point():
                kind = given.dtype if isinstance(given, Tensor) else type(given).__name__
                raise TypeError(f"{prefix} a floating tensor, got {kind}")
            if given.shape != own.shape:
                raise ValueError(f"{prefix} shape {list(own.shape)}, got {list(given.shape)}")
        offset = tensors.get("offset")
        if offset is not None and not (
            isinstance(offset, Tensor)
            and (offset.shape, offset.dtype) == ((), torch.int64)
            and offset >= 0
        ):
            raise ValueError(
                f"load_state_dict: offset: expected an int64 scalar of 0 or more, got {offset!r}"
            )
        self.detach()
        _copy_all(self._stored(), tensors)
        if self.journal is not None:
            self.journal.zero_()
        self.offset = None if offset is None else int(offset)

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {"recurrent": self.recurrent, "history": self.history}
        return tensors if self.journal is None else {**tensors, "journal": self.journal}

    def _stored(self) -> dict[str, Tensor]:
        recurrent = self.recurrent.mT if self.state_layout == "vk" else self.recurrent
        return {"recurrent": recurrent, "history": self.history}

    def _outline(self) -> dict[str, object]:
        outline: dict[str, object] = {"journal": None}
        outline.update({name: f"{x.dtype} {list(x.shape)}" for name, x in self._tensors().items()})
        options = ("state_layout", "head_order", "decay_per_channel")
        return outline | {name: getattr(self, name) for name in options}

    def _refuse_journal(self, method: str) -> None:
        if self.journal is not None:
            raise ValueError(
                f"{method}: expected a state without a journal, which only the mixer reads, "
                "got one with a journal"
            )
