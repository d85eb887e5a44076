// Linear attention on WebGPU. An output is a sum of terms, one for each tile along the depth and
// each summed head. A launch runs as many terms side by side as fill the GPU, each into a part of
// the workspace. Later launches add to those parts, and a last one adds them up in order.
#include "ops/linear_attention/webgpu/recurrent.h"

#include <algorithm>

#include "ops/linear_attention/kernels.h"
#include "platform/webgpu/loops.h"
#include "platform/webgpu/quads.h"

namespace dk::linear_attention {
namespace wgsl {
namespace {

using recurrent::Job;
using recurrent::Scan;
using webgpu::Access;
using webgpu::has_quads;

constexpr int kThreads = 128;
constexpr int64_t kDepth = 128;  // Of a workgroup's tile
constexpr int64_t kWidth = 64;
constexpr int64_t kBytesOfLongRounds = 27 << 10;

struct Plan {
  Plan(const Problem& p, const Context& context, const Job& job)
      : terms(p.heads / job.out_heads * ceil_div(job.depth, kDepth)),
        columns(p.sequences.count * job.out_heads * ceil_div(job.width, kWidth)),
        direct(terms * job.scan_count == 1),
        sums{1, p.sequences.batch, p.sequences.tokens, job.out_heads, job.width} {
    if (context.invariant || columns == 0) return;
    const int64_t room = spare_bytes(context) / greater<int64_t>(sums.outputs() * 4, 1);
    sums.parts = std::clamp<int64_t>(lesser(kFullGrid / columns, room), 1, terms);
  }

  int64_t terms;    // Of each scan
  int64_t columns;  // Workgroups for each term
  bool direct;      // The only term is the output.
  Terms sums;
};

void zero_gaps(const Context& context, const Sequences& sequences, const View<5>& out,
               int64_t heads, int64_t depth, int64_t width) {
  if (!sequences.cu_seqlens || !out) return;
  webgpu::check_loops(context, depth * width / kThreads);
  webgpu::Launch(context, "ops/linear_attention/webgpu/gaps.wgsl", kThreads)
      .sequences(sequences)
      .param("heads", heads)
      .param("depth", depth)
      .param("width", width)
      .output("out", out, {1, sequences.tokens, heads, depth, width})
      .run(sequences.tokens * heads);
}

void run_terms(const Problem& p, const Context& context, const Job& job, const Plan& plan,
               const Scan& scan, int64_t first_term, bool continues) {
  const int64_t batch = p.sequences.batch;
  const int64_t tokens = p.sequences.tokens;
  const int64_t parts = lesser(plan.sums.parts, plan.terms - first_term);
  const View<5> out = plan.direct ? with_axis(job.out, 0) : plan.sums.view(context);
  // Each choice is a pipeline, so only what sets the speed is compiled in: an fp32 history, or
  // decode's fp32 states, or else the tokens.
  const auto has_floats = [&](const auto& view) {
    return view.dtype == DK_FLOAT32 && has_quads(view, job.width);
  };
  const bool decodes = tokens * batch <= 8 * p.sequences.count;
  const bool fixed_history = !scan.history || has_floats(scan.history);
  const bool fixed_states =
      decodes && !scan.history && has_floats(scan.from) && has_floats(scan.to);
  const bool fixed_tokens = webgpu::is_tuned(context, p.q.dtype) && !decodes && !scan.history &&
                            has_quads(scan.reader, job.depth) &&
                            has_quads(scan.writer, job.depth) && has_quads(scan.value, job.width) &&
                            has_quads(out, job.width);
  const Access of_states = webgpu::fixed_if(fixed_states);
  const Access of_tokens = webgpu::fixed_if(fixed_tokens);
  const bool long_rounds =
      !fixed_states && webgpu::limits_of(context.device).workgroup_bytes >= kBytesOfLongRounds;

  const int64_t loops_of_history = fixed_history ? 32 : 128;
  webgpu::check_loops(context, tokens * (3 + (scan.history ? loops_of_history : 0)));
  webgpu::Launch launch(context, "ops/linear_attention/webgpu/scan.wgsl", kThreads);
  add_gate(launch, p);
  add_order(launch, context, p.strict, p.decay_last != scan.reverse, fixed_tokens);
  launch.sequences(p.sequences)
      .constant("ROUND", long_rounds ? 8 : 4)
      .constant("STORES_HISTORY", scan.history && !scan.reverse)
      .constant("ADDS_HISTORY", scan.history && scan.reverse)
      .param("depth", job.depth)
      .param("width", job.width)
      .param("out_heads", job.out_heads)
      .param("parts", parts)
      .param("first_term", first_term)
      .param("continues", continues)
      .param("reverse", scan.reverse)
      .param("write_scale", scan.write_scale)
      .param("read_scale", scan.read_scale)
      .input("reader", scan.reader, {batch, tokens, p.heads, job.depth}, of_tokens)
      .input("writer", scan.writer, {batch, tokens, p.heads, job.depth}, of_tokens)
      .input("value", scan.value, {batch, tokens, p.heads, job.width}, of_tokens)
      // Never written, but a state that is updated in place then needs no pipeline of its own.
      .output("source", scan.from, {p.sequences.count, p.heads, job.depth, job.width}, of_states)
      .output("destination", scan.to, {p.sequences.count, p.heads, job.depth, job.width}, of_states)
      .output("history", scan.history, {batch, tokens, p.heads, job.depth, job.width},
              webgpu::fixed_if(fixed_history))
      .output("out", out, {parts, batch, tokens, job.out_heads, job.width}, of_tokens)
      .run(plan.columns * parts);
}

}  // namespace

View<5> with_axis(const View<4>& view, int axis) {
  View<5> wider = {view.data, view.dtype};
  for (int i = 0; i < 4; ++i) wider.stride[i < axis ? i : i + 1] = view.stride[i];
  return wider;
}

int64_t spare_bytes(const Context& context) {
  return lesser<int64_t>(webgpu::limits_of(context.device).binding_bytes, 256 << 20);
}

void add_gate(webgpu::Launch& launch, const Problem& p) {
  const View<3> multipliers = {p.decay.data, p.decay.dtype, {0, 0, p.decay.stride[0]}};
  launch.param("gate_is_log", static_cast<bool>(p.g))
      .input("gate", p.g ? p.g : multipliers, {p.sequences.batch, p.sequences.tokens, p.heads});
}

void add_order(webgpu::Launch& launch, const Context& context, bool reads_first, bool decays_last,
               bool tuned) {
  const int order = (reads_first ? 1 : 0) | (decays_last ? 2 : 0);
  launch.param("order", order)
      .constant("ORDER", tuned && !webgpu::is_software(context) ? order : -1);
}

size_t Terms::end() const {
  return begin + round_up<size_t>(parts * outputs() * sizeof(float), DK_WORKSPACE_ALIGNMENT);
}

View<5> Terms::view(const Context& context) const {
  return {static_cast<char*>(context.workspace) + begin,
          DK_FLOAT32,
          {outputs(), tokens * heads * width, heads * width, width, 1}};
}

void Terms::add_up(const Context& context, const Sequences& sequences, const View<4>& out) const {
  const int64_t lanes = parts > 8 && outputs() < kFullGrid * 16 ? 16 : 1;
  webgpu::check_loops(context, parts / lanes);
  zero_gaps(context, sequences, with_axis(out, 3), heads, 1, width);
  webgpu::Launch(context, "ops/linear_attention/webgpu/sum.wgsl", kThreads)
      .sequences(sequences)
      .constant("LANES", lanes)
      .param("parts", parts)
      .param("heads", heads)
      .param("width", width)
      .input("terms", view(context), {parts, batch, tokens, heads, width})
      .output("out", out, {batch, tokens, heads, width})
      .run(ceil_div(outputs(), kThreads / lanes));
}

void Terms::add_up(const Context& context, const View<1>& out) const {
  add_up(context, {.count = 1, .batch = 1, .tokens = 1},
         {out.data, out.dtype, {0, 0, out.stride[0]}});
}

size_t workspace_bytes(const Problem& p, const Context& context, const Job& job) {
  const Plan plan(p, context, job);
  return plan.direct ? 0 : plan.sums.end();
}

void run(const Problem& p, const Context& context, const Job& job) {
  const Plan plan(p, context, job);
  for (int scan = 0; scan < job.scan_count; ++scan) {
    for (int64_t term = 0; term < plan.terms; term += plan.sums.parts) {
      run_terms(p, context, job, plan, job.scans[scan], term, scan > 0 || term > 0);
    }
  }
  if (plan.direct) {
    zero_gaps(context, p.sequences, with_axis(job.out, 3), job.out_heads, 1, job.width);
  } else {
    plan.sums.add_up(context, p.sequences, job.out);
  }
  zero_gaps(context, p.sequences, p.history, p.heads, p.key_dim, p.value_dim);
}

}  // namespace wgsl

constinit const Kernel<Problem> kWebGpuRecurrent = {
    .name = "webgpu_recurrent",
    .backend = Backend::kWebGpu,
    .general = true,
    .workspace_bytes =
        [](const Problem& p, const Context& context) {
          return wgsl::workspace_bytes(p, context, recurrent::forward_job(p));
        },
    .run = [](const Problem& p,
              const Context& context) { wgsl::run(p, context, recurrent::forward_job(p)); }};

}  // namespace dk::linear_attention
