"""FlashInfer's GDN prefill."""

import inspect
from functools import partial

from flashinfer.gdn_prefill import chunk_gated_delta_rule

from deltakern.cli.bench.peers.layouts import flatten_batch, read_flat, require_gdn_prefill
from deltakern.cli.cases import DeltaRuleCase
from deltakern.cli.contender import Call
from deltakern.cli.inputs import Tensors, boundaries

_TAKES_MAX_SEQLEN = "max_seqlen" in inspect.signature(chunk_gated_delta_rule).parameters


def bind(case: DeltaRuleCase, inputs: Tensors) -> Call:
    """Versions that ignore the normalisation flag fail the check on those rows."""
    require_gdn_prefill(case)
    flat = flatten_batch(inputs)
    run = partial(
        chunk_gated_delta_rule,
        flat["q"],
        flat["k"],
        flat["v"],
        flat["g"].exp(),  # It takes the decay itself, not its logarithm.
        flat["beta"].float(),
        output_final_state=True,
        cu_seqlens=boundaries(case, flat["q"].device).long(),
        use_qk_l2norm_in_kernel=case.normalize,
        **({"max_seqlen": max(case.lengths)} if _TAKES_MAX_SEQLEN else {}),
    )
    return Call(run, partial(read_flat, inputs))
