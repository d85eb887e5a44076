#include "support/batches.h"

#include <numeric>
#include <utility>

namespace dk::test {

std::vector<Batch> batches_with_optional_states(int64_t length) {
  std::vector<Batch> batches;
  for (const States states : {States::kNone, States::kInitial, States::kFinal, States::kInPlace}) {
    batches.push_back({.rows = 2, .tokens = length, .states = states});
  }
  return batches;
}

std::vector<Batch> packed_batches(int64_t length) {
  const int64_t half = (length + 1) / 2;
  Batch uneven = Batch::packed({1, length, half});
  Batch with_empty = Batch::packed({0, half, 0, 0, length, 0});
  with_empty.index_dtype = DK_INT64;
  with_empty.states = States::kInPlace;
  const Batch with_gaps{.tokens = length + half + 2 + half,
                        .cu_seqlens = {2, 2 + length, 2 + length + half},
                        .states = States::kFinal};
  return {uneven, with_empty, with_gaps};
}

std::vector<Batch> batches_with_slots(int64_t length) {
  const Batch permuted{
      .rows = 2, .tokens = length, .states = States::kInPlace, .slots = 4, .read_slots = {3, 1}};
  const Batch moved{.rows = 3,
                    .tokens = length,
                    .slots = 3,
                    .read_slots = {2, 2, -1},
                    .write_slots = {0, -1, 1},
                    .index_dtype = DK_INT64};
  const Batch fresh_alone{.rows = 2, .tokens = length, .fresh = {0, 7}, .fresh_dtype = DK_INT32};
  // As serving engines call it: packed, in place, and slot 0 for padding.
  Batch serving = Batch::packed({1, length, 1, (length + 1) / 2});
  serving.states = States::kInPlace;
  serving.slots = 5;
  serving.write_slots = {4, 1, 0, 2};
  serving.fresh = {0, 0, 0, 1};
  serving.first_valid_slot = 1;
  return {permuted, moved, fresh_alone, serving};
}

Batch random_batch(Random& random, int64_t longest) {
  const int64_t count = random.integer(1, 3);
  Batch batch{.rows = count, .tokens = random.integer(1, longest)};
  if (random.chance(0.5)) {
    Integers lengths(count);
    for (int64_t& length : lengths) length = random.chance(0.15) ? 0 : random.integer(1, longest);
    batch = Batch::packed(lengths);
    if (random.chance(0.25)) batch.tokens += random.integer(1, 9);
  }
  batch.states = random.pick({States::kNone, States::kInitial, States::kFinal, States::kSeparate,
                              States::kSeparate, States::kInPlace, States::kInPlace});
  batch.index_dtype = random.pick<dk_dtype>({DK_INT32, DK_INT64});
  if (batch.states == States::kNone || random.chance(0.6)) return batch;

  batch.first_valid_slot = random.integer(0, 1);
  batch.slots = batch.first_valid_slot + 2 * count;
  Integers slots(2 * count);
  std::iota(slots.begin(), slots.end(), batch.first_valid_slot);
  for (int64_t i = 1; i < 2 * count; ++i) std::swap(slots[i], slots[random.integer(0, i)]);
  for (int64_t& slot : slots) {
    if (random.chance(0.15)) slot = batch.first_valid_slot - 1;
  }
  batch.read_slots.assign(slots.begin(), slots.begin() + count);
  if (random.chance(0.5) && batch.states != States::kInitial) {
    batch.write_slots.assign(slots.begin() + count, slots.end());
  }
  if (random.chance(0.5)) {
    for (int64_t n = 0; n < count; ++n) batch.fresh.push_back(random.integer(0, 1));
  }
  return batch;
}

}  // namespace dk::test
