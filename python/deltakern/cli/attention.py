"""Linear attention and the block index as contenders."""

from functools import partial
from typing import Any

from deltakern.cli.cases import AttentionCase, CentroidsCase, IndexCase, TopkCase
from deltakern.cli.contender import Call, output_alone
from deltakern.torch import block_centroids, block_topk, linear_attention, superposition


def bind_attention(case: AttentionCase, arguments: dict[str, Any]) -> Call:
    """`arguments` holds the inputs and the kernels' names."""
    if case.form == "dragon":
        arguments = {**arguments, "k": None, "scale": 1.0, "strict": True, "decay_last": True}
    return Call(partial(linear_attention, **arguments, final_state=case.resumes))


def bind_index(case: IndexCase, arguments: dict[str, Any]) -> Call:
    """`arguments` holds the inputs and the kernels' names."""
    if isinstance(case, CentroidsCase):
        return Call(
            partial(block_centroids, **arguments, block_size=case.block_size, final_state=False)
        )
    if isinstance(case, TopkCase):
        choose = partial(
            block_topk,
            **arguments,
            top_k=case.top_k,
            block_size=case.block_size,
            distance_penalty=case.distance_penalty,
        )
        return Call(choose, output_alone)
    return Call(partial(superposition, **arguments), output_alone)
