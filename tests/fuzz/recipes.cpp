#include "recipes.h"

#include <algorithm>

namespace dk::fuzz {

Batch::Batch(Scene& scene, bool plain) {
  Choices& choose = scene.choose;
  const bool packed = !plain && choose.flag();
  count = !plain && choose.one_in(32) ? 0 : scene.few(choose.one_in(4) ? 12 : 3);
  rows = packed ? 1 : count;
  tokens = choose.one_in(3) ? scene.few(4) : scene.size_or_zero();
  pool = count;
  lengths.assign(std::min<int64_t>(count, 12), tokens);
  if (!packed) return;
  tokens *= lengths.size() / 2 + 1;
  for (size_t n = 0; n <= lengths.size(); ++n) {
    boundaries.push_back(choose.below(std::clamp<int64_t>(tokens, 0, 65535) + 1));
  }
  std::sort(boundaries.begin(), boundaries.end());
  if (!choose.one_in(4)) boundaries.front() = 0;
  if (!choose.one_in(4)) boundaries.back() = tokens;
  for (size_t n = 0; n < lengths.size(); ++n) lengths[n] = boundaries[n + 1] - boundaries[n];
}

void Batch::add_cu_seqlens(Scene& scene, Field field) const {
  scene.indices(field, {count + 1}, boundaries).when(!boundaries.empty());
}

void Batch::add_slots(Scene& scene, const dk_slots*& field, bool allowed, bool stores) {
  Choices& choose = scene.choose;
  auto& slots = scene.make<dk_slots>();
  const bool present = allowed && choose.flag();
  scene.link(field, slots, present);
  indexed = present && !choose.one_in(4);
  first_valid = scene.option(slots.first_valid, indexed ? choose.below(2) : 0);
  const bool both = stores && choose.flag();
  Integers reads;
  Integers writes;
  Integers fresh;
  if (indexed) pool = first_valid;
  const int64_t shared = indexed ? take_slot() : 0;  // No sequence writes it.
  for (size_t n = 0; n < lengths.size(); ++n) {
    fresh.push_back(choose.one_in(3) ? 1 : 0);
    if (!indexed) continue;
    if (choose.one_in(250)) pool += 520;  // Conflicts are sought in windows of the pool.
    const int64_t own = take_slot();
    writes.insert(writes.begin(), choose.one_in(8) ? first_valid - 1 : own);
    reads.insert(reads.begin(), choose.one_in(8)           ? first_valid - 1
                                : both && choose.one_in(3) ? shared
                                                           : own);
  }
  const bool reading = both || choose.flag();
  scene.indices(slots.read, {count}, reads).when(indexed && reading);
  scene.indices(slots.write, {count}, writes).when(indexed && (both || !reading));
  Tensor& flags = scene.indices(slots.fresh, {count}, fresh).when(present && choose.flag());
  if (choose.flag()) flags.view.dtype = DK_BOOL;
}

Heads::Heads(Scene& scene) {
  key_dim = scene.size();
  value_dim = scene.size();
  key = scene.few(scene.choose.one_in(8) ? 20 : 3);
  value = key * scene.few(3);
}

void add_final_state(Scene& scene, Field field, Field initial, const Integers& shape, bool present,
                     bool pooled, dk_dtype dtype) {
  Tensor& state = scene.output(field, shape, dtype).when(present);
  if (pooled) state.updated();
  if (!present || initial == nullptr || !scene.choose.flag()) return;
  // The initial state takes the output's layout, as an output may not overlap itself.
  scene.of(initial).alias(state);
}

}  // namespace dk::fuzz
