// Linear attention's backward pass on WebGPU: three scans, and decay.wgsl.
#include "ops/linear_attention/webgpu/recurrent.h"

#include <algorithm>
#include <cmath>

#include "ops/linear_attention_backward/kernels.h"
#include "ops/linear_attention_backward/scans.h"
#include "platform/webgpu/loops.h"
#include "platform/webgpu/quads.h"

namespace dk::linear_attention::backward {
namespace {

using webgpu::Access;
using webgpu::has_quads;

constexpr int kThreads = 128;
constexpr int64_t kRound = 8;
constexpr int64_t kKeys = 32;  // Of a workgroup's tile
constexpr int64_t kValues = 64;

// A state's tiles are dealt out to parts. A task is one part of one state.
struct DecayPlan {
  DecayPlan(const Problem& p, const Context& context) {
    const linear_attention::Problem& f = p.forward;
    const Sequences& sequences = f.sequences;
    const int64_t states = sequences.count * f.heads;
    const int64_t rounds = greater<int64_t>(ceil_div(sequences.tokens, kRound), 1);
    tiles = ceil_div(f.key_dim, kKeys) * ceil_div(f.value_dim, kValues);
    span = static_cast<int64_t>(std::ceil(std::sqrt(static_cast<double>(rounds))));
    const int64_t room =
        std::clamp<int64_t>(wgsl::spare_bytes(context) / (floats_each() * 4), 1, wgsl::kFullGrid);
    if (!context.invariant && states > 0) parts = std::clamp<int64_t>(room / states, 1, tiles);
    tasks = states * parts;
    groups = lesser(tasks, room);
    terms = p.grad_g ? wgsl::Terms{parts, sequences.batch, sequences.tokens, f.heads, 1}
                     : wgsl::Terms{parts * sequences.count, 1, 1, f.heads, 1};
  }

  // Of a workgroup's checkpoints
  [[nodiscard]] int64_t floats_each() const { return 2 * span * kKeys * kValues; }
  [[nodiscard]] size_t bytes() const {
    return terms.end() + groups * floats_each() * sizeof(float);
  }

  int64_t tiles = 0;
  int64_t span = 0;  // Rounds between the outer checkpoints, of which there are no more than that.
  int64_t parts = 1;
  int64_t tasks = 0;
  int64_t groups = 0;  // Of a launch
  wgsl::Terms terms;
};

void run_tasks(const Problem& p, const Context& context, const DecayPlan& plan, int64_t first_tile,
               int64_t first_task) {
  const linear_attention::Problem& f = p.forward;
  const wgsl::Terms& terms = plan.terms;
  const webgpu::Shape keys = {f.sequences.batch, f.sequences.tokens, f.heads, f.key_dim};
  const webgpu::Shape values = {f.sequences.batch, f.sequences.tokens, f.heads, f.value_dim};
  const webgpu::Shape states = {f.sequences.count, f.heads, f.key_dim, f.value_dim};
  const View<1> checkpoints = {
      static_cast<char*>(context.workspace) + terms.end(), DK_FLOAT32, {1}};
  const bool tuned = webgpu::is_tuned(context, f.q.dtype) && !p.grad_history &&
                     has_quads(f.q, f.key_dim) && has_quads(f.k, f.key_dim) &&
                     has_quads(f.v, f.value_dim) && has_quads(p.grad_o, f.value_dim);
  const Access of_tokens = webgpu::fixed_if(tuned);
  webgpu::check_loops(context, f.sequences.tokens * (p.grad_history ? 12 : 7));
  webgpu::Launch launch(context, "ops/linear_attention_backward/webgpu/decay.wgsl", kThreads);
  wgsl::add_gate(launch, f);
  wgsl::add_order(launch, context, /*reads_first=*/false, f.decay_last, tuned);
  launch.sequences(f.sequences)
      .param("heads", f.heads)
      .param("key_dim", f.key_dim)
      .param("value_dim", f.value_dim)
      .param("scale", f.scale)
      .param("per_token", static_cast<bool>(p.grad_g))
      .param("parts", plan.parts)
      .param("span", plan.span)
      .param("first_tile", first_tile)
      .param("first_task", first_task)
      .input("q", f.q, keys, of_tokens)
      .input("k", f.k, keys, of_tokens)
      .input("v", f.v, values, of_tokens)
      .input("grad_o", p.grad_o, values, of_tokens)
      .input("initial_state", f.initial_state, states)
      .input("grad_final_state", p.grad_final_state, states)
      .input("grad_history", p.grad_history,
             {f.sequences.batch, f.sequences.tokens, f.heads, f.key_dim, f.value_dim},
             p.grad_history ? Access::kAny : Access::kFixed)
      .output("checkpoints", checkpoints, {plan.groups * plan.floats_each()}, Access::kFixed)
      .output("terms", terms.view(context), {terms.parts, terms.batch, terms.tokens, f.heads, 1})
      .run(lesser(plan.groups, plan.tasks - first_task));
}

void run_decay(const Problem& p, const Context& context) {
  const DecayPlan plan(p, context);
  for (int64_t tile = 0; tile < plan.tiles; tile += plan.parts) {
    for (int64_t task = 0; task < plan.tasks; task += plan.groups) {
      run_tasks(p, context, plan, tile, task);
    }
  }
  if (const View<3>& out = p.grad_g) {
    plan.terms.add_up(context, p.forward.sequences,
                      {out.data, out.dtype, {out.stride[0], out.stride[1], out.stride[2]}});
  } else {
    plan.terms.add_up(context, p.grad_per_head);
  }
}

// The launches use the workspace one after another.
size_t workspace_bytes(const Problem& p, const Context& context) {
  size_t bytes = p.grad_g || p.grad_per_head ? DecayPlan(p, context).bytes() : 0;
  for (const recurrent::Job& job : jobs(p)) {
    if (job.out) bytes = greater(bytes, wgsl::workspace_bytes(p.forward, context, job));
  }
  return bytes;
}

void run(const Problem& p, const Context& context) {
  for (const recurrent::Job& job : jobs(p)) {
    if (job.out) wgsl::run(p.forward, context, job);
  }
  if (p.grad_g || p.grad_per_head) run_decay(p, context);
}

}  // namespace

constinit const Kernel<Problem> kWebGpuRecurrent = {.name = "webgpu_recurrent",
                                                    .backend = Backend::kWebGpu,
                                                    .general = true,
                                                    .workspace_bytes = workspace_bytes,
                                                    .run = run};

}  // namespace dk::linear_attention::backward
