// The Hopper kernels for gates per channel and few heads.
//
// There, each chunk is prepared by up to four blocks: for two slices of its values, and again for
// the summaries of a split. So a launch of its own, a warp to a chunk, first does the costly part.
#include "ops/delta_rule/cuda/chunked/sm90.cuh"

namespace dk::delta_rule::chunked {
namespace {

using MixShape = HopperShape<Gates::kPerChannel, kNarrowestSlice, 1>;
constexpr int kResidentWarps = 12;  // What shared memory has room for.

__global__ void __launch_bounds__(cuda::kWarpSize, kResidentWarps)
    mixes_kernel(const __grid_constant__ Problem p, Mixes mixes, int stage_bytes,
                 const __grid_constant__ Hopper<MixShape>::Maps maps) {
  using S = MixShape;
  auto& stage = *cuda::dynamic_shared<Stage<S>>();
  auto& control = *reinterpret_cast<Control<S>*>(cuda::dynamic_shared() + stage_bytes);
  const auto heads = static_cast<unsigned>(p.value_heads);
  const auto head = static_cast<int>(blockIdx.x % heads);
  const unsigned tile = blockIdx.x / heads;
  const int lane = cuda::lane_index();
  cuda::wait_for_previous_grid();
  cuda::allow_next_grid();

  const int64_t n = p.sequences.sequence_of_tile(tile, S::kTokens);
  const Sequence sequence = cuda::fetch_sequence(p.sequences, n);
  const int64_t token = (tile - p.sequences.first_tile(n, S::kTokens)) * S::kTokens;
  if (sequence.padding || token < 0 || token >= sequence.length) return;
  const Chunk chunk = {0, static_cast<int>(lesser<int64_t>(sequence.length - token, S::kTokens))};
  Job& job = control.job;
  if (lane == 0) {
    job.batch = static_cast<int>(sequence.batch);
    job.begin = static_cast<int>(sequence.begin + token);
    job.head = head;
    job.key_head = p.key_head(head);
    job.column = job.columns = 0;
    job.v = {};
    job.beta = rows_of(p.beta, job.batch, job.begin, head, 0);
    control.keys_loaded[0].init(1);
    cuda::fence_async_proxy();
  }
  __syncwarp();
  const Hopper<S> platform(p, maps, stage, control, 0, /*queries=*/true);
  platform.start_keys(chunk);
  for (int channel = lane; channel < S::kKeys; channel += cuda::kWarpSize) {
    control.dt_bias[channel] = dt_bias_of(p, head, channel);
  }
  const DecayActivation activate(p, head);
  ChannelPreparer<S, StagedGates<S>, Task::kMixes> preparer(p, job, chunk, stage, activate,
                                                            control.dt_bias);
  platform.await_keys(chunk, 0);
  __syncwarp();
  Factors<S>& factors = control.factors[0];
  preparer.prepare_keys(stage, factors);
  if (lane < S::kTokens) {
    const float spare[8] = {factors.erase[lane], factors.output[lane]};
    Quad::pack(spare).store(stage.spare_of_mix(lane));
  }
  __syncwarp();
  static_assert(sizeof(stage.mix) == Mixes::kBytes);
#pragma unroll
  for (int step = 0; step < Mixes::kBytes; step += cuda::kWarpSize * sizeof(Quad)) {
    const size_t at = step + lane * sizeof(Quad);
    Quad::load(reinterpret_cast<const float*>(stage.mix.bytes + at))
        .store_global(reinterpret_cast<float*>(mixes.at(head, tile) + at));
  }
}

}  // namespace

void launch_mixes(const Problem& p, const Context& context, const Mixes& mixes) {
  Problem keys = p;
  keys.v = keys.o = keys.write = {};
  keys.write_per_channel = false;
  const int stage_bytes = stage_bytes_of<MixShape>(keys);
  const cuda::LaunchShape shape = {mixes.tiles * p.value_heads, cuda::kWarpSize,
                                   stage_bytes + int{sizeof(Control<MixShape>)}, /*overlap=*/true};
  cuda::launch<mixes_kernel>(context, shape, keys, mixes, stage_bytes,
                             Hopper<MixShape>::Maps(keys));
}

template void launch_hopper<Gates::kPremixed, 64>(Scans, const Context&, const Schedule&, bool);
template void launch_hopper<Gates::kPremixed, 128>(Scans, const Context&, const Schedule&, bool);

}  // namespace dk::delta_rule::chunked
