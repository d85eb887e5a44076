"""FlashQLA's GDN prefill."""

from functools import partial

from flash_qla import chunk_gated_delta_rule

from deltakern.cli.bench.peers.layouts import require_gdn_prefill
from deltakern.cli.cases import DeltaRuleCase
from deltakern.cli.contender import Call
from deltakern.cli.inputs import Tensors


def bind(case: DeltaRuleCase, inputs: Tensors) -> Call:
    """Its arguments and layouts are ours."""
    require_gdn_prefill(case)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": case.normalize}
    return Call(partial(chunk_gated_delta_rule, **inputs, **options))
