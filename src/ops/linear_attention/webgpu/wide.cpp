#include "ops/linear_attention/webgpu/wide.h"

#include <algorithm>
#include <utility>

#include "ops/linear_attention/kernels.h"
#include "platform/webgpu/loops.h"
#include "platform/webgpu/quads.h"

namespace dk::linear_attention {
namespace wgsl {
namespace {

using webgpu::fixed_if;
using webgpu::has_quads;

constexpr int kProductThreads = 256;
constexpr int kWeighThreads = 64;
constexpr int64_t kSide = 128;           // Of a product's tile
constexpr int64_t kLeastShare = 256;     // Of the keys, for a part
constexpr int64_t kNarrowestKeys = 256;  // For which these kernels are chosen

Terms square_of(const Problem& p) {
  return {1, p.sequences.batch, p.sequences.tokens, p.heads, p.sequences.tokens};
}

}  // namespace

Verdict supports_wide(const Problem& p, const Context& context, int64_t most_work) {
  const int64_t tokens = p.sequences.tokens;
  if (p.initial_state || p.final_state || p.history) return declines("it keeps no states");
  if (p.sequences.cu_seqlens) return declines("the sequences are packed");
  if (p.g_per_token) return declines("g is given per token");
  if (context.invariant) return declines("the call is invariant");
  const int64_t rows = p.sequences.batch * tokens * p.heads;
  if (rows == 0) return declines("there are no tokens");
  if (tokens > spare_bytes(context) / 4 / rows) return declines("its T x T matrices are too large");
  const bool pays = p.key_dim >= kNarrowestKeys && (tokens + kSide) * (p.key_dim + p.value_dim) <=
                                                       most_work * p.key_dim * p.value_dim;
  return pays ? accepts() : defers("the keys are narrow, or the tokens many");
}

Terms score_terms(const Problem& p, const Context& context) {
  Terms terms = square_of(p);
  const int64_t side = ceil_div(terms.tokens, kSide);
  const int64_t tiles = terms.batch * terms.heads * side * (side + 1) / 2;
  const int64_t room = spare_bytes(context) / 4 / terms.outputs();
  terms.parts = std::clamp<int64_t>(lesser(kFullGrid / tiles, p.key_dim / kLeastShare), 1, room);
  return terms;
}

void multiply(const Problem& p, const Context& context, const View<4>& left, const View<4>& right,
              int64_t depth, const Terms& shape, const View<5>& out, Triangle triangle) {
  const int64_t share = round_up<int64_t>(ceil_div(depth, shape.parts), 16);
  // Each choice is a pipeline, so only the tensors that are as wide as the keys are compiled in.
  const bool tuned = webgpu::is_tuned(context, p.q.dtype);
  const bool fixed_in =
      tuned && triangle == Triangle::kLowerOut && has_quads(left, depth) && has_quads(right, depth);
  const bool fixed_out = tuned && triangle != Triangle::kLowerOut && has_quads(out, shape.width);
  webgpu::check_loops(context, share * 3 / 8);
  webgpu::Launch(context, "ops/linear_attention/webgpu/product.wgsl", kProductThreads)
      .param("batch", shape.batch)
      .param("tokens", shape.tokens)
      .param("heads", p.heads)
      .param("width", shape.width)
      .param("depth", depth)
      .param("share", share)
      .param("triangle", static_cast<int>(triangle))
      .input("left", left, {shape.batch, shape.tokens, p.heads, depth}, fixed_if(fixed_in))
      .input("right", right, {shape.batch, shape.width, p.heads, depth}, fixed_if(fixed_in))
      .output("out", out, {shape.parts, shape.batch, shape.tokens, p.heads, shape.width},
              fixed_if(fixed_out))
      .run(shape.parts * shape.batch * p.heads * ceil_div(shape.tokens, kSide) *
           ceil_div(shape.width, kSide));
}

void apply(const Problem& p, const Context& context, const View<4>& square, const View<4>& tokens,
           int64_t width, const View<4>& out, Triangle triangle) {
  Terms shape = square_of(p);
  shape.width = width;
  multiply(p, context, square, flipped(tokens), shape.tokens, shape, with_axis(out, 0), triangle);
}

View<4> make_scores(const Problem& p, const Context& context, const View<5>& grad_scores,
                    const View<5>& slopes) {
  const Terms terms = score_terms(p, context);
  const View<5> scores = terms.view(context);
  const int64_t rows = terms.batch * terms.tokens;
  multiply(p, context, p.q, p.k, p.key_dim, terms, scores, Triangle::kLowerOut);
  webgpu::check_loops(context, ceil_div<int64_t>(terms.tokens, kWeighThreads) * (terms.parts + 2));
  webgpu::Launch launch(context, "ops/linear_attention/webgpu/weigh.wgsl", kWeighThreads);
  add_gate(launch, p);
  launch.param("tokens", terms.tokens)
      .param("heads", p.heads)
      .param("parts", terms.parts)
      .param("scale", p.scale)
      .param("sees_itself", !p.strict)
      .param("symmetric", p.key_is_query)
      .output("scores", scores, {terms.parts, terms.batch, terms.tokens, p.heads, terms.tokens})
      .output("grad_scores", grad_scores, {1, terms.batch, terms.tokens, p.heads, terms.tokens})
      .output("slopes", slopes, {rows, 1, 1, p.heads, 1})
      .run(rows * p.heads);
  return first_part(scores);
}

View<4> first_part(const View<5>& parts) {
  View<4> part = {parts.data, parts.dtype};
  std::copy_n(parts.stride + 1, 4, part.stride);
  return part;
}

View<4> flipped(View<4> view) {
  std::swap(view.stride[1], view.stride[3]);
  return view;
}

}  // namespace wgsl

constinit const Kernel<Problem> kWebGpuWide = {
    .name = "webgpu_wide",
    .backend = Backend::kWebGpu,
    .supports = [](const Problem& p,
                   const Context& context) { return wgsl::supports_wide(p, context, 6); },
    .workspace_bytes = [](const Problem& p,
                          const Context& context) { return wgsl::score_terms(p, context).end(); },
    .run =
        [](const Problem& p, const Context& context) {
          wgsl::apply(p, context, wgsl::make_scores(p, context), p.v, p.value_dim, p.o,
                      wgsl::Triangle::kLowerLeft);
        }};

}  // namespace dk::linear_attention
