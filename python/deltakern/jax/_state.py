"""What a layer remembers between calls."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from deltakern._errors import UnsupportedError
from deltakern._mixer_checks import state_shapes
from deltakern._spellings import POOL_SPELLINGS
from deltakern.jax._call import Call
from deltakern.jax._operation import Operation

_STATIC = {"static": True}
_POOLS = ("recurrent", "history", "journal")


def _no_plain_form(*_: object) -> NoReturn:
    raise UnsupportedError("mixer_commit: the plain JAX form has no journal")


class _Commit(Operation):
    def objection(self, call: Call) -> str:
        return "this op has no gradient"


_COMMIT = _Commit("mixer_commit", _no_plain_form, spellings=POOL_SPELLINGS)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class MixerState:
    """The states of N sequences, or a pool of N slots: a pytree, of which calls return a new one.

    Attributes:
        recurrent: [N, Hv, K, V], or [N, Hv, V, K] with `state_layout="vk"`.
        history: [N, C, S]: the convolution's last S >= W - 1 inputs, newest last.
        journal: [N, Hk, L, width] or None: up to L tokens that those two do not include yet.
        head_order, decay_per_channel: Of the calls that write the journal.
    """

    recurrent: Array
    history: Array
    journal: Array | None = None
    _: KW_ONLY
    state_layout: Literal["kv", "vk"] = field(default="kv", metadata=_STATIC)
    head_order: Literal["grouped", "tiled"] = field(default="grouped", metadata=_STATIC)
    decay_per_channel: bool = field(default=False, metadata=_STATIC)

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
        dtype: DTypeLike = jnp.float32,
        state_dtype: DTypeLike | None = None,
        device: jax.Device | jax.sharding.Sharding | None = None,
        journal_length: int = 0,
        state_layout: Literal["kv", "vk"] = "kv",
        head_order: Literal["grouped", "tiled"] = "grouped",
        decay_per_channel: bool = False,
    ) -> "MixerState":
        """A state that has seen nothing, as `deltakern.torch.MixerState.zeros`."""
        sizes = (key_heads, value_heads, key_dim, value_dim, conv_width)
        recurrent, history, journal = state_shapes(
            batch, sizes, journal_length, state_layout, decay_per_channel
        )
        wide = jnp.promote_types(dtype, jnp.float32)
        return cls(
            jnp.zeros(recurrent, state_dtype or wide, device=device),
            jnp.zeros(history, dtype, device=device),
            jnp.zeros(journal, wide, device=device) if journal_length else None,
            state_layout=state_layout,
            head_order=head_order,
            decay_per_channel=decay_per_channel,
        )

    def commit(
        self,
        rejected: Array | None = None,
        *,
        read_slots: Array | None = None,
        write_slots: Array | None = None,
        first_valid_slot: int = 0,
        error_flag: jax.Ref | None = None,
        kernel: str | None = None,
    ) -> "MixerState":
        """The state with its journal applied, less the `rejected` newest tokens, and emptied."""
        inputs = _COMMIT.arrays(
            "", rejected=rejected, read_slots=read_slots, write_slots=write_slots
        )
        options = {
            "decay_per_channel": self.decay_per_channel,
            "state_layout": self.state_layout,
            "head_order": self.head_order,
            "first_valid_slot": first_valid_slot,
        }
        results = _COMMIT.call(inputs, options, pools(_COMMIT, self), kernel, None, error_flag)
        return with_pools(self, results)


def pools(operation: Operation, state: MixerState, prefix: str = "") -> dict[str, Array]:
    """The state's arrays under the names of an op's results."""
    argument = f"{prefix}state"
    if not isinstance(state, MixerState):
        raise TypeError(
            f"{operation.name}: {argument}: expected a MixerState, got {type(state).__name__}"
        )
    names = ("recurrent", "history") if state.journal is None else _POOLS
    return {prefix + x: operation.array(f"{argument}.{x}", getattr(state, x)) for x in names}


def with_pools(state: MixerState, results: dict[str, Array], prefix: str = "") -> MixerState:
    recurrent, history = results[f"{prefix}recurrent"], results[f"{prefix}history"]
    journal = results.get(f"{prefix}journal")
    return replace(state, recurrent=recurrent, history=history, journal=journal)
