#include "ops/causal_conv/webgpu/operands.h"

#include <algorithm>
#include <utility>

#include "platform/webgpu/software.h"
#include "platform/webgpu/words.h"

namespace dk::causal_conv {
namespace {

// What taps.wgsl needs.
webgpu::Launch declare_taps(const Problem& p, const Context& context, std::string_view shader,
                            webgpu::Access weight_access) {
  const Sequences& sequences = p.sequences;
  webgpu::Launch launch(context, shader, kWebGpuThreads);
  launch.constant("IDS", static_cast<bool>(p.seq_idx))
      .param("channels", p.channels)
      .param("activation", p.activation)
      .param("wide_ids", p.seq_idx.dtype == DK_INT64)
      .sequences(sequences)
      .input("seq_idx", webgpu::as_words(p.seq_idx), {sequences.batch, sequences.tokens, 2})
      .input("weight", p.weight, {p.channels, p.width}, weight_access)
      .input("bias", p.bias, {p.channels});
  return launch;
}

int64_t block_threads(const Problem& p, int64_t parts) {
  return parts * ceil_div<int64_t>(p.channels, 4);
}

}  // namespace

Verdict supports_on_webgpu(int64_t width, int64_t columns) {
  constexpr int64_t kMaxWidth = 64;
  constexpr int64_t kMaxColumns = 4096;
  if (width > kMaxWidth) return declines("W is above 64, the limit on WebGPU");
  if (columns > kMaxColumns) return declines("S is above 4096, the limit on WebGPU");
  return accepts();
}

webgpu::Launch declare_channel(const Problem& p, const Context& context, std::string_view shader) {
  const Sequences& sequences = p.sequences;
  webgpu::Launch launch = declare_taps(p, context, shader, webgpu::Access::kAny);
  launch.param("initial_columns", p.initial_columns)
      .input("x", p.x, {sequences.batch, sequences.tokens, p.channels})
      .input("initial_state", p.initial_state,
             {std::max<int64_t>(sequences.initial_slots, 0), p.channels, p.initial_columns});
  return launch;
}

Verdict supports_blocks(const Problem& p, const Context& context) {
  if (!p.weight) return declines("there is no filter");
  if (p.sequences.tokens < std::max<int64_t>(p.width, 2)) return declines("the call is an update");
  if (p.width > 5) return declines("W is above 5");
  if (p.width != 4 && webgpu::is_software(context)) {
    return declines("a software adapter builds it only for W = 4");
  }
  return accepts();
}

webgpu::Launch declare_blocks(const Problem& p, const Context& context, std::string_view shader,
                              const BlockWork& work) {
  const Sequences& sequences = p.sequences;
  const bool along_tokens = is_along_tokens(p);
  const auto oriented = [&](View<3> view) {
    if (along_tokens) std::swap(view.stride[1], view.stride[2]);
    return view;
  };
  const int64_t last_size = along_tokens ? sequences.tokens : p.channels;
  const webgpu::Shape shape = {sequences.batch, along_tokens ? p.channels : sequences.tokens,
                               last_size};
  const bool whole = last_size % 4 == 0;
  const webgpu::Access access = webgpu::tuned_access(context, p.x.dtype == DK_FLOAT32 && whole);
  webgpu::Launch launch = declare_taps(p, context, shader, access);
  launch.constant("WIDTH", p.width)
      .constant("BLOCKS", work.blocks)
      .constant("ALONG_TOKENS", along_tokens)
      .constant("ROLLED", webgpu::is_software(context))
      .constant("WHOLE", whole)
      .param("threads", block_threads(p, work.parts))
      .param("parts", work.parts)
      .input("x", oriented(p.x), shape, access)
      .input("paired", oriented(work.paired), shape, access)
      .output("result", oriented(work.result), shape, access)
      .output("second_result", oriented(work.second_result), shape, access);
  return launch;
}

int64_t block_groups(const Problem& p, int64_t parts) {
  return ceil_div<int64_t>(block_threads(p, parts), kWebGpuThreads);
}

}  // namespace dk::causal_conv
