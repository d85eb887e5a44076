#include "ops/causal_conv/webgpu/operands.h"

#include <algorithm>

namespace dk::causal_conv {

Verdict supports_on_webgpu(int64_t width, int64_t columns) {
  constexpr int64_t kMaxWidth = 64;
  constexpr int64_t kMaxColumns = 4096;
  if (width > kMaxWidth) return declines("W is above 64, the limit on WebGPU");
  if (columns > kMaxColumns) return declines("S is above 4096, the limit on WebGPU");
  return accepts();
}

webgpu::Launch declare_taps(const Problem& p, const Context& context, std::string_view shader,
                            webgpu::Access weight_access) {
  const Sequences& sequences = p.sequences;
  webgpu::Launch launch(context, shader, kWebGpuThreads);
  launch.constant("IDS", static_cast<bool>(p.seq_idx))
      .param("channels", p.channels)
      .param("activation", p.activation)
      .param("wide_ids", p.seq_idx.dtype == DK_INT64)
      .sequences(sequences)
      .input("seq_idx", as_words(p.seq_idx), {sequences.batch, sequences.tokens, 2})
      .input("weight", p.weight, {p.channels, p.width}, weight_access)
      .input("bias", p.bias, {p.channels});
  return launch;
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

}  // namespace dk::causal_conv
