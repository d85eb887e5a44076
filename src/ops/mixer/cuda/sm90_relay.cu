// Plans and launches a relay.
//
// The convolution and the norm each take half of every SM that the scan leaves, and stay there:
// small blocks would spread over all SMs, and the scan needs whole ones. A sequence has its own
// blocks, as all scans take their tokens at the same rate.
#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "ops/delta_rule/cuda/chunked/schedule.h"
#include "ops/mixer/cuda/relay_sides.cuh"
#include "ops/mixer/relay.h"

namespace dk::mixer {
namespace relay {
namespace {

namespace chunked = delta_rule::chunked;

__global__ void __launch_bounds__(kSideThreads)
    fill_counters_kernel(Relay inputs, Relay outputs, int first_tasks, int tile_tasks,
                         int tile_outputs) {
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();
  const unsigned tile = blockIdx.x * kSideThreads + threadIdx.x;
  if (tile >= inputs.tiles) return;
  *inputs.at(blockIdx.y, tile * Relay::kTokens) = tile == 0 ? first_tasks : tile_tasks;
  *outputs.at(blockIdx.y, tile * Relay::kTokens) = tile_outputs;
}

__global__ void __launch_bounds__(kSideThreads, 2)
    convolve_ahead_kernel(const __grid_constant__ causal_conv::Problem p,
                          const __grid_constant__ Relay relay, bool dense_weights,
                          int32_t* error_flag) {
  cuda::wait_for_previous_grid();  // In this order, for the kernels that follow do not wait.
  cuda::allow_next_grid();
  ConvolutionAhead convolution(p, relay);
  convolution.run_starts(error_flag);
  convolution.run_rest(dense_weights);
}

__global__ void __launch_bounds__(kSideThreads, 2)
    normalise_behind_kernel(const __grid_constant__ gated_norm::Problem p,
                            const __grid_constant__ Sequences sequences,
                            const __grid_constant__ Relay relay, int lane_bits) {
  cuda::allow_next_grid();
  cuda::join_relay(relay);
  NormBehind(p, relay, lane_bits).run(cuda::fetch_sequence(sequences, blockIdx.y));
  cuda::wait_for_previous_grid();  // Later kernels wait only for this one.
}

// Nanoseconds, and bytes a nanosecond, on an H100.
constexpr float kRelayStartTime = 5000;
constexpr float kCardRate = 2850;
constexpr float kSideRate = 30;         // Of one SM beside the scan.
constexpr float kScanSlowdown = 1.17F;  // From sharing the memory.

// What the convolution and the norm move for a token.
float side_bytes(const Trio& trio) {
  const int64_t outputs = trio.norm.heads * trio.norm.channels;
  return static_cast<float>(sizeof(BFloat16) * (2 * trio.convolution.channels + 3 * outputs));
}

struct RelayPlan {
  chunked::Plan scan;
  int64_t side_blocks = 0;  // For each sequence; 0 if the scan leaves no room.
  float time = 0;           // If one sequence of a packed call has all the tokens.
};

RelayPlan plan_relay(const Trio& trio, const Context& context) {
  const delta_rule::Problem& rule = trio.rule;
  const Sequences& sequences = rule.sequences;
  const int64_t share = cuda::device_info(context.device.index).multiprocessors / sequences.count;
  RelayPlan best;
  for (const chunked::Variant& variant : chunked::hopper_variants(rule)) {
    if (!chunked::can_relay(chunked::needs_channel_gates(rule), variant.columns)) continue;
    const int64_t scans = rule.value_heads * ceil_div<int64_t>(rule.value_dim, variant.columns);
    const int64_t side = (share - scans) / 2 * 2;  // They come in pairs.
    if (side <= 0) continue;
    const chunked::Plan scan = chunked::whole_plan(rule, variant);
    const float side_time = side_bytes(trio) * static_cast<float>(sequences.tokens) /
                            (kSideRate * static_cast<float>(side));
    const float time = kRelayStartTime + std::max(kScanSlowdown * scan.time, side_time);
    if (best.side_blocks == 0 || time < best.time) best = {scan, side, time};
  }
  return best;
}

Verdict supports(const Trio& trio, const Context& context) {
  const auto& [convolution, rule, norm] = trio;
  const Sequences& sequences = rule.sequences;
  if (chunked::hopper_supports(rule, context).kind != Verdict::kAccepts) {
    return declines("the rule's cuda_hopper does not take its part");
  }
  if (context.invariant) return declines("large batches get other kernels for the two sides");
  const auto fits = [](const auto& view, int axis, int64_t bytes) {
    return view.has_aligned_rows(axis, bytes) && std::abs(view.stride[1]) < chunked::kMaxCount;
  };
  if (convolution.width != causal_conv::kMaxTaps) return declines("W is not 4");
  if (norm.channels > gated_norm::kPiece * cuda::kWarpSize) return declines("V is above 256");
  if (!fits(convolution.x, 2, 2 * ConvolutionAhead::kChannels) || !fits(norm.z, 3, 16)) {
    return declines("the rows of qkv and z are not dense, aligned, and under 2^30 apart");
  }
  const RelayPlan plan = plan_relay(trio, context);
  if (plan.side_blocks == 0) return declines("the scans would leave no SM free");
  const auto tokens = static_cast<float>(sequences.batch * sequences.tokens);
  const float in_turn =
      chunked::make_plan({&rule, 1}, context, chunked::hopper_variants(rule)).time +
      side_bytes(trio) * tokens / kCardRate;
  return plan.time < in_turn ? accepts() : defers("the three ops are faster one after the other");
}

int64_t tiles_of(const Sequences& sequences) {
  return ceil_div<int64_t>(sequences.tokens, Relay::kTokens);
}

int64_t counters_of(const Sequences& sequences) {
  return sequences.count * tiles_of(sequences) * Relay::kSpacing;
}

size_t workspace_bytes(const Trio& trio, const Context& /*context*/) {
  return 2 * sizeof(int32_t) * counters_of(trio.rule.sequences);
}

void run(const Trio& trio, const Context& context) {
  const auto& [convolution, rule, norm] = trio;
  const Sequences& sequences = rule.sequences;
  RelayPlan plan = plan_relay(trio, context);
  const Relay inputs = {static_cast<int32_t*>(context.workspace), tiles_of(sequences)};
  const Relay outputs = {inputs.counters + counters_of(sequences), inputs.tiles};
  plan.scan.schedule.inputs = inputs;
  plan.scan.schedule.outputs = outputs;
  const auto side_shape = [&](int64_t blocks) {
    return cuda::LaunchShape{{blocks, sequences.count}, kSideThreads, 0, /*overlap=*/true};
  };

  cuda::launch<fill_counters_kernel>(
      context, side_shape(ceil_div<int64_t>(inputs.tiles, kSideThreads)), inputs, outputs,
      ConvolutionAhead::tasks_of_tile(convolution, 0),
      ConvolutionAhead::tasks_of_tile(convolution, 1),
      static_cast<int>(Relay::kTokens * norm.heads * norm.channels));
  const cuda::LaunchShape shape = side_shape(plan.side_blocks);
  cuda::launch_pairs<convolve_ahead_kernel>(context, shape, convolution, inputs,
                                            causal_conv::has_dense_weights(convolution),
                                            context.error_flag);
  chunked::run_plan({&rule, 1}, context, plan.scan);
  cuda::launch_pairs<normalise_behind_kernel>(context, shape, norm, sequences, outputs,
                                              gated_norm::lane_bits_of(norm));
}

}  // namespace
}  // namespace relay

constinit const Kernel<Trio> kHopperRelay = {
    .supports = relay::supports, .workspace_bytes = relay::workspace_bytes, .run = relay::run};

}  // namespace dk::mixer
