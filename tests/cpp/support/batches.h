// Arrangements of sequences and state slots that every op is tested on.
#pragma once

#include <vector>

#include "support/call.h"

namespace dk::test {

// Each has sequences of about `length` tokens, and of exactly one if `length` is 1.
std::vector<Batch> batches_with_optional_states(int64_t length);
std::vector<Batch> packed_batches(int64_t length);
std::vector<Batch> batches_with_slots(int64_t length);

// Any valid mix of those, with no sequence above `longest` tokens.
Batch random_batch(Random& random, int64_t longest);

}  // namespace dk::test
