"""The C ABI's names, where those of the Python front ends differ."""

SPELLINGS = {
    "a_log": "A_log",
    "grad_a_log": "grad_A_log",
    "o": "out",
    "y": "out",
    "grad_o": "grad_out",
    "grad_y": "grad_out",
    "slots.read": "read_slots",
    "slots.write": "write_slots",
    "slots.fresh": "fresh",
    "slots.first_valid": "first_valid_slot",
    "DK_DECAY_LOG": "decay_form='log'",
    "DK_DECAY_BOUNDED": "'bounded'",
    "DK_GATE_ACTIVATED": "'activated'",
}

POOL_SPELLINGS = {
    **SPELLINGS,
    "state:": "state.recurrent:",
    "conv_state": "state.history",
    "journal:": "state.journal:",
}

MIXER_SPELLINGS = {
    **POOL_SPELLINGS,
    "g:": "a:",
    "beta:": "b:",
    "checkpoints:": "checkpoint_slots:",
    "checkpoints.positions": "checkpoint_positions",
    "checkpoints.slots": "checkpoint_slots",
    "checkpoints.state": "checkpoint_state.recurrent",
    "checkpoints.conv_state": "checkpoint_state.history",
}

CENTROIDS_SPELLINGS = {**SPELLINGS, "centroids:": "out:"}
TOPK_SPELLINGS = {**SPELLINGS, "indices:": "out:"}
SUPERPOSITION_SPELLINGS = {**SPELLINGS, "output": "out"}
