// Checks the arguments that say where sequences lie and which slots they use.
#pragma once

#include <cstdint>

#include "core/arguments.h"
#include "core/sequences.h"

namespace dk {

// Empty and broadcast tensors have any number of sequences for free, but checks and kernels do not.
void check_sequence_count(const char* name, int64_t count);

// Checks `cu_seqlens` and `slots` as tensors, for a call of `batch` rows of `tokens` tokens.
Sequences read_sequences(Arguments& arguments, int64_t batch, int64_t tokens,
                         const dk_tensor* cu_seqlens, const dk_slots* slots, bool stores_state);

// The number of slots that a state must have: any with slot indices, else one per sequence.
inline int64_t expected_slots(const Sequences& sequences) {
  return sequences.read_slots ? kAnySize : sequences.count;
}

// Records the sizes of the checked state pools. On the host, checks the lengths and slots too.
void attach_states(Sequences& sequences, const Arguments& arguments, const dk_tensor* initial_state,
                   const dk_tensor* final_state);

}  // namespace dk
