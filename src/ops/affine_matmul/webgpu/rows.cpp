// The affine matrix product on WebGPU: gemv.wgsl for decode, and gemm.wgsl for the rest.
#include "ops/affine_matmul/kernels.h"
#include "platform/webgpu/loops.h"
#include "platform/webgpu/quads.h"

namespace dk::affine_matmul {
namespace {

using webgpu::Access;
using webgpu::fixed_if;
using webgpu::has_quads;

constexpr int kGemvThreads = 128;
constexpr int64_t kGemvRows = 16;  // Of a workgroup
constexpr int64_t kGemvMostTokens = 48;
constexpr int64_t kBytesOfFourTokens = 18 << 10;
constexpr int kGemmThreads = 256;
constexpr int64_t kGemmSide = 128;

webgpu::Launch& add_problem(webgpu::Launch& launch, const Problem& p, Access of_x, Access of_weight,
                            Access of_groups) {
  return launch.param("tokens", p.tokens)
      .param("rows", p.rows)
      .param("depth", p.depth)
      .param("bits", p.bits)
      .param("group_shift", p.group_shift)
      .input("x", p.x, {p.tokens, p.depth}, of_x)
      .input("weight", p.weight, {p.rows, p.row_length()}, of_weight)
      .input("scales", p.scales, {p.rows, p.groups()}, of_groups)
      .input("biases", p.biases, {p.rows, p.groups()}, of_groups)
      .output("y", p.y, {p.tokens, p.rows});
}

void launch_gemv(const Problem& p, const Context& context) {
  const bool has_room = webgpu::limits_of(context.device).workgroup_bytes >= kBytesOfFourTokens;
  // Four tokens make a long shader, which a software adapter builds for the usual width only.
  const bool shares = p.tokens > 1 && has_room && (p.bits == 4 || !webgpu::is_software(context));
  const int64_t tokens = shares ? 4 : 1;
  const bool takes_quads = (p.bits != 0 || webgpu::is_tuned(context, p.weight.dtype)) &&
                           p.bits % 4 == 0 && has_quads(p.weight, p.row_length());
  // Each choice is a pipeline, so only the usual decode has everything compiled in.
  const bool usual = webgpu::is_tuned(context, p.x.dtype) && takes_quads &&
                     has_quads(p.x, p.depth) &&
                     (p.bits == 0 ? p.weight.dtype : p.scales.dtype) == p.x.dtype;
  webgpu::check_loops(context, p.depth / 100);
  webgpu::Launch launch(context, "ops/affine_matmul/webgpu/gemv.wgsl", kGemvThreads);
  add_problem(launch, p, fixed_if(usual), fixed_if(takes_quads), fixed_if(usual || p.bits == 0))
      .constant("BITS", p.bits)
      .constant("TOKENS", tokens)
      .run(ceil_div(p.tokens, tokens) * ceil_div(p.rows, kGemvRows));
}

void launch_gemm(const Problem& p, const Context& context) {
  const bool tuned = webgpu::is_tuned(context, p.x.dtype) && has_quads(p.x, p.depth);
  const bool fixed_weight = tuned && p.weight.dtype == p.x.dtype && has_quads(p.weight, p.depth);
  const bool fixed_x = fixed_weight || (tuned && p.bits != 0);
  webgpu::check_loops(context, p.depth * 3 / 8);
  webgpu::Launch launch(context, "ops/affine_matmul/webgpu/gemm.wgsl", kGemmThreads);
  add_problem(launch, p, fixed_if(fixed_x), fixed_if(fixed_weight), fixed_if(p.bits == 0))
      .constant("QUANTISED", p.bits != 0)
      .run(ceil_div(p.tokens, kGemmSide) * ceil_div(p.rows, kGemmSide));
}

View<2> from_line(View<2> view, int64_t line, int axis = 0) {
  if (!view) return view;
  view.data = static_cast<char*>(view.data) + line * view.stride[axis] * size_of(view.dtype);
  return view;
}

// Halves the tokens or the rows until each tensor fits a binding. A single line that does not is
// refused by its launch.
template <auto kLaunch>
void run_in_parts(const Problem& p, const Context& context) {
  if (p.tokens == 0) return;
  const auto fits = [&](const View<2>& view, int64_t lines, int64_t length) {
    return !view || webgpu::fits_binding(context.device, view, {lines, length});
  };
  const bool rows_fit = fits(p.weight, p.rows, p.row_length()) &&
                        fits(p.scales, p.rows, p.groups()) && fits(p.biases, p.rows, p.groups()) &&
                        fits(p.y, 1, p.rows);
  const bool tokens_fit = fits(p.x, p.tokens, p.depth) && fits(p.y, p.tokens, p.rows);
  Problem first = p;
  Problem second = p;
  if (!rows_fit && p.rows > 1) {
    first.rows = p.rows < 2 * kGemmSide ? p.rows / 2 : round_up(p.rows / 2, kGemmSide);
    second.rows -= first.rows;
    for (View<2>* view : {&second.weight, &second.scales, &second.biases}) {
      *view = from_line(*view, first.rows);
    }
    second.y = from_line(p.y, first.rows, 1);
  } else if (!tokens_fit && p.tokens > 1) {
    first.tokens = p.tokens / 2;
    second.tokens -= first.tokens;
    for (View<2>* view : {&second.x, &second.y}) *view = from_line(*view, first.tokens);
  } else {
    kLaunch(p, context);
    return;
  }
  run_in_parts<kLaunch>(first, context);
  run_in_parts<kLaunch>(second, context);
}

Verdict supports_gemv(const Problem& p, const Context& context) {
  if (p.depth % 4 != 0) return declines("K is not a multiple of 4");
  // An invariant call takes one kernel whatever its tokens.
  if (context.invariant) return defers("the call is invariant");
  return p.tokens > kGemvMostTokens ? defers("there are more than 48 tokens") : accepts();
}

}  // namespace

constinit const Kernel<Problem> kWebGpuGemv = {.name = "webgpu_gemv",
                                               .backend = Backend::kWebGpu,
                                               .supports = supports_gemv,
                                               .run = run_in_parts<launch_gemv>};
constinit const Kernel<Problem> kWebGpuGemm = {.name = "webgpu_gemm",
                                               .backend = Backend::kWebGpu,
                                               .general = true,
                                               .run = run_in_parts<launch_gemm>};

}  // namespace dk::affine_matmul
