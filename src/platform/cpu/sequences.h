// Zeroes what a host kernel owes to tokens that it does not compute. Views are [batch, token, head,
// channel], and may be absent.
#pragma once

#include <cstdint>

#include "core/sequences.h"

namespace dk::cpu {

// The packed tokens that belong to no sequence.
void zero_gaps(const Sequences& sequences, const View<4>& view, int64_t heads, int64_t channels);

// Likewise for [batch, token, channel].
void zero_gaps(const Sequences& sequences, const View<3>& view, int64_t channels);

// The gaps, and the tokens of padding sequences.
void zero_unused(const Sequences& sequences, const View<4>& view, int64_t heads, int64_t channels);

}  // namespace dk::cpu
