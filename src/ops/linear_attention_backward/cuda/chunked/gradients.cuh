// The launch that makes all gradients from the checkpoints. v's is attend.cuh in reverse.
#pragma once

#include "ops/linear_attention/cuda/chunked/attend.cuh"
#include "ops/linear_attention_backward/cuda/chunked/keys.cuh"

namespace dk::linear_attention::chunked {

// Tasks come in groups, with those of v first. A group is one chunk of one head, whose tasks then
// meet in the L2 cache. With a shared v there is only one, since v's tasks are much the longest.
template <class Platform>
struct GradientProgram {
  static constexpr int kTokens = Platform::kTokens;
  static constexpr bool kMasks = true;
  static constexpr int kHelperRegisters = AttendProgram<Platform>::kHelperRegisters;

  static void launch(const Job& job, const Context& context, const KeyOutputs& outputs) {
    GradientProgram program = {.value_tiles = ceil_div(job.values, kTokens),
                               .key_tiles = ceil_div(job.keys, kTokens),
                               .sharing = job.heads / job.out_heads,
                               .outputs = outputs};
    const int groups = program.sharing == 1 ? job.chunks * job.heads : 1;
    program.of_values = job.chunks * job.out_heads / groups * program.value_tiles;
    program.of_keys = job.chunks * job.heads / groups * program.key_tiles;
    program.tasks = groups * (program.of_values + program.of_keys);
    launch_program<Platform>(job, context, program,
                             groups == 1 ? 1 : program.of_values + program.of_keys);
  }

  __device__ __forceinline__ void handle_unused(const Job& job) const {
    handle_unused_rows(job);
    cuda::zero_gaps(job.p.sequences, outputs.grad_q, job.heads, job.keys);
    if (outputs.grad_k) cuda::zero_gaps(job.p.sequences, outputs.grad_k, job.heads, job.keys);
  }

  template <class Function>
  __device__ __forceinline__ void for_steps(const Job& job, Function function) const {
    // After the first round, the blocks that began with a short task are served first.
    const auto blocks = static_cast<int>(gridDim.x);
    const auto block = static_cast<int>(blockIdx.x);
    const int later = sharing == 1 ? block : blocks - 1 - block;
    for (int task = block, round = blocks; task < tasks; task = round + later, round += blocks) {
      const int group = task / (of_values + of_keys);
      const int within = task % (of_values + of_keys);
      Step step = {};
      step.reverse = within < of_values;
      step.kind = step.reverse ? Step::kAttend : Step::kKeyGradients;
      const int index =
          step.reverse ? group * of_values + within : group * of_keys + within - of_values;
      const int tiles = step.reverse ? value_tiles : key_tiles;
      const int heads = step.reverse ? job.out_heads : job.heads;
      step.key = step.value = index % tiles * kTokens;
      step.head = index / tiles % heads;
      step.chunk = index / tiles / heads;
      if (!find_chunk<kTokens>(job, step)) continue;
      for (int left = step.reverse ? sharing : 1; left > 0; --left, ++step.head) {
        step.is_last = left == 1;
        function(step);
      }
    }
  }

  static __device__ __forceinline__ int panels(const Job& job, const Step& step) {
    return step.reverse ? Attention<Platform, true>::panels(job)
                        : KeyGradients<Platform>::panels(job);
  }

  static __device__ __forceinline__ Request request(const Job& job, const Step& step, int i) {
    if (step.reverse) return Attention<Platform, true>::request(job, step, i);
    return KeyGradients<Platform>::request(job, step, i);
  }

  __device__ __forceinline__ void work(Workbench<Platform>& bench, Steps<Platform>& steps,
                                       int kind) const {
    if (kind == Step::kAttend) {
      Attention<Platform, true>::work(bench, steps);
    } else {
      steps.take([&](const Step& step, Decays<kTokens>& decays) {
        KeyGradients<Platform>::work(bench, outputs, step, decays);
      });
    }
  }

  int tasks;
  int of_values, of_keys;  // Tasks in a group
  int value_tiles, key_tiles;
  int sharing;  // Heads for each head of v
  KeyOutputs outputs;
};

}  // namespace dk::linear_attention::chunked
