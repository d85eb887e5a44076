// Seeded interleavings of prefill, decode, roll-back, commit, checkpoints and the reuse of slots.
#include <numeric>
#include <utility>

#include "support/mixer_server.h"

namespace dk::test {
namespace {

MixerCase random_case(uint64_t seed, bool with_journal, Random& random) {
  MixerCase spec = {.key_heads = random.integer(1, 2),
                    .key_dim = random.pick({8, 16, 40}),
                    .value_dim = random.pick({8, 24, 72}),
                    .width = random.integer(2, 4),
                    .capacity = with_journal ? random.pick({1, 4, 5, 9}) : 0,
                    .slots = 9,
                    .first_valid_slot = random.integer(0, 1),
                    .dtype = random.pick({DK_FLOAT32, DK_FLOAT32, DK_BFLOAT16}),
                    .state_dtype = random.pick({DK_FLOAT32, DK_FLOAT32, DK_BFLOAT16}),
                    .index_dtype = random.pick({DK_INT32, DK_INT64}),
                    .per_channel = random.chance(0.4),
                    .conv_bias = random.chance(0.5),
                    .state_layout = random.pick({DK_STATE_KV, DK_STATE_VK}),
                    .head_order = random.pick({DK_HEADS_GROUPED, DK_HEADS_TILED}),
                    .seed = seed};
  spec.value_heads = spec.key_heads * random.integer(1, 3);
  spec.columns = spec.width - random.integer(0, 1);
  spec.own_checkpoint_pools = with_journal || spec.state_dtype != DK_FLOAT32;
  return spec;
}

// Deals out the slots, so that no two uses meet.
Requests random_requests(const MixerServer& server, Random& random) {
  const MixerCase& spec = server.call.spec;
  Integers unused(spec.slots - spec.first_valid_slot);
  std::iota(unused.begin(), unused.end(), spec.first_valid_slot);
  const auto deal = [&] {
    if (unused.empty()) return int64_t{-1};
    std::swap(unused[random.integer(0, std::ssize(unused) - 1)], unused.back());
    const int64_t slot = unused.back();
    unused.pop_back();
    return slot;
  };
  const bool spreads = spec.capacity == 0 && random.chance(0.3);
  const bool prefills = random.chance(0.5);
  Requests requests(random.integer(1, 4));
  for (Request& request : requests) {
    request.slot = random.chance(0.1) ? spec.first_valid_slot - 1 : deal();
    request.tokens =
        prefills && random.chance(0.4) ? random.integer(6, 20) : random.pick({0, 1, 1, 2, 4, 5});
    request.fresh = random.chance(0.15);
    if (random.chance(0.2)) request.write = random.chance(0.3) ? -1 : deal();
    if (request.slot < spec.first_valid_slot) continue;
    request.rejected = random.integer(0, server.rejectable(request.slot));
    if (spreads) request.token_slots = {deal(), request.slot, deal()};
    for (int64_t position = 0; prefills && !unused.empty() && random.chance(0.3);) {
      position = random.integer(position, request.tokens);
      request.checkpoint_positions.push_back(position);
      request.checkpoint_slots.push_back(deal());
    }
  }
  return requests;
}

void interleave(MixerServer& server, int steps, Random& random) {
  for (int step = 0; step < steps && !testing::Test::HasFailure(); ++step) {
    Requests requests = random_requests(server, random);
    if (!server.call.journal || !random.chance(0.15)) {
      server.serve(requests, {.unused_after = random.integer(0, 1)});
      continue;
    }
    for (Request& request : requests) request.checkpoint_positions = request.checkpoint_slots = {};
    server.commit(requests);
  }
}

using MixerInterleaving = MixerTest;

TEST_P(MixerInterleaving, EqualsEachSequenceAlone) {
  const uint64_t seeds = fitted({}).key_dim > 64 ? 8 : 16;  // The oracle is slow on large heads.
  for (uint64_t seed = 1; seed <= (small() ? seeds / 4 : seeds); ++seed) {
    Random random(seed);
    with_server(random_case(seed, seed % 2 == 0, random),
                [&](MixerServer& server) { interleave(server, small() ? 6 : 12, random); });
  }
}

DK_TEST_EACH_KERNEL(MixerInterleaving, "mixer");

}  // namespace
}  // namespace dk::test
