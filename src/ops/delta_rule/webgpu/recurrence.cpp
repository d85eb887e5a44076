#include "ops/delta_rule/webgpu/recurrence.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "platform/webgpu/software.h"

namespace dk::delta_rule {
namespace {

using webgpu::Access;

constexpr int64_t kMaxKeyDim = 512;
constexpr int64_t kVectorBytes = 16;
// The most tokens of a sequence in one launch. Drivers end a dispatch that runs for seconds, and
// lavapipe a thread's loops after 65,535 iterations.
constexpr int64_t kSpan = 1024;
constexpr int64_t kSoftwareSpan = 128;

bool is_float_gdn(const Problem& p) {
  return p.q.dtype == DK_FLOAT32 && p.beta.dtype == DK_FLOAT32 && !p.g_per_channel;
}

bool is_decode(const Sequences& sequences) {
  constexpr int64_t kMostTokens = 2;  // A sequence, on average
  return sequences.batch * sequences.tokens <= kMostTokens * sequences.count;
}

}  // namespace

Verdict WebGpuRecurrence::supports(const Problem& p, const Context& /*context*/) {
  return p.key_dim <= kMaxKeyDim ? accepts() : declines("K is above 512, the limit on WebGPU");
}

Verdict WebGpuRecurrence::supports_vectors(const Problem& p, const Context& context) {
  if (p.key_dim % 4 != 0 || p.value_dim % 4 != 0) return declines("K or V is not a multiple of 4");
  if ((p.key_dim <= 64 || p.key_dim > 128) && webgpu::is_software(context)) {
    return declines("a software adapter builds it only for K from 68 to 128");
  }
  return supports(p, context);
}

void WebGpuRecurrence::add_heads(webgpu::Launch& launch, const Problem& p) {
  launch.sequences(p.sequences)
      .param("key_heads", p.key_heads)
      .param("value_heads", p.value_heads)
      .param("members", p.value_heads / p.key_heads)
      .param("key_dim", p.key_dim)
      .param("value_dim", p.value_dim)
      .param("tiled_heads", p.tiled_heads);
}

WebGpuRecurrence::WebGpuRecurrence(const Problem& p, const Context& context, bool vectors)
    : p_(p),
      context_(context),
      software_(webgpu::is_software(context)),
      vectors_(vectors),
      access_(vectors ? webgpu::tuned_access(context, is_float_gdn(p)) : Access::kAny),
      span_tokens_(software_ ? kSoftwareSpan : kSpan),
      transposed_(vectors && (p.final_state ? p.final_state : p.initial_state).stride[2] == 1),
      channel_decay_(p.g_per_channel),
      erases_(p.erase) {
  // One build serves more gates, as a gate per head has stride 0 and an absent one is neutral.
  if (access_ == Access::kAny) channel_decay_ = erases_ = !vectors || channel_decay_ || erases_;
  const int keys = std::max(32, static_cast<int>(std::bit_ceil<uint64_t>(p.key_dim)));
  // It adds in another order than a prefill does.
  direct_ = vectors && is_decode(p.sequences) && !context.invariant;
  lanes_ = direct_ ? std::clamp(keys / 8, 8, 32) : std::max(8, keys / 16);
  runs_ = keys / lanes_ / 4;
  threads_ = std::min(8 * lanes_, 128);
  slices_ = ceil_div<int64_t>(p.value_dim, slice_columns());
  round_ = direct_ ? 1 : threads_ / lanes_;
  const int64_t bytes = webgpu::limits_of(context.device).workgroup_bytes;
  while (round_ > 1 && round_bytes() > bytes) round_ /= 2;
}

// The arrays of tokens.wgsl, and those of the prelude's sums.
int64_t WebGpuRecurrence::round_bytes() const {
  const int key_arrays = 2 + (channel_decay_ ? 1 : 0) + (erases_ ? 1 : 0);
  const int token_vectors = key_arrays * runs_ * lanes_ + 3 * threads_ / lanes_ + 1;
  return kVectorBytes * (round_ * token_vectors + 2 * threads_);
}

int64_t WebGpuRecurrence::spans() const {
  return std::max<int64_t>(ceil_div(p_.sequences.tokens, span_tokens_), 1);
}

int64_t WebGpuRecurrence::carried_rows() const {
  const Sequences& sequences = p_.sequences;
  if (spans() == 1) return 0;
  return sequences.cu_seqlens ? std::min(sequences.count, spans()) : sequences.count;
}

int64_t WebGpuRecurrence::groups(int64_t span) const {
  return (span == 0 ? p_.sequences.count : carried_rows()) * p_.value_heads * slices_;
}

size_t WebGpuRecurrence::workspace_bytes() const {
  return sizeof(float) * groups(1) * slice_size();
}

void WebGpuRecurrence::add_pool(webgpu::Launch& launch, std::string_view name, View<4> pool,
                                int64_t slots, bool output) const {
  if (transposed_) std::swap(pool.stride[2], pool.stride[3]);
  const webgpu::Shape shape = {std::max<int64_t>(slots, 0), p_.value_heads,
                               transposed_ ? p_.value_dim : p_.key_dim,
                               transposed_ ? p_.key_dim : p_.value_dim};
  // As an output, a pool has one build whether or not it is updated in place.
  output = output || access_ == Access::kAny;
  output ? launch.output(name, pool, shape, access_) : launch.input(name, pool, shape, access_);
}

webgpu::Launch WebGpuRecurrence::declare(std::string_view shader, int64_t span,
                                         void* workspace) const {
  const Sequences& sequences = p_.sequences;
  const webgpu::Shape qk = {sequences.batch, sequences.tokens, p_.key_heads, p_.key_dim};
  const webgpu::Shape by_key = {sequences.batch, sequences.tokens, p_.value_heads, p_.key_dim};
  const webgpu::Shape by_value = {sequences.batch, sequences.tokens, p_.value_heads, p_.value_dim};
  View<2> carried;
  if (groups(1) > 0) carried = {workspace, DK_FLOAT32, {slice_size(), 1}};

  webgpu::Launch launch(context_, shader, threads_);
  add_heads(launch, p_);
  launch.constant("KEY_LANES", lanes_)
      .constant("RUNS", runs_)
      .constant("ROUND", round_)
      .constant("DIRECT", direct_)
      .constant("SPREAD", direct_ && !transposed_)
      .constant("EXACT", access_ == Access::kFixed && p_.key_dim == int64_t{4} * runs_ * lanes_ &&
                             p_.value_dim % slice_columns() == 0)
      .constant("ROLLED", software_)
      .constant("WHOLE", vectors_)
      .constant("TRANSPOSED", transposed_)
      .constant("CHANNEL_DECAY", channel_decay_)
      .constant("ERASES", erases_)
      .param("span", span)
      .param("span_tokens", span_tokens_)
      .param("by_position", carried_rows() > 0 && carried_rows() < sequences.count)
      .param("slices", slices_)
      .param("normalize", p_.normalize_qk)
      .param("decay_form", p_.decay_form)
      .param("gate_form", p_.gate_form)
      .param("scale", p_.scale)
      .param("qk_eps", p_.qk_eps)
      .param("lower_bound", p_.lower_bound)
      .input("q", p_.q, qk, access_)
      .input("k", p_.k, qk, access_)
      .input("v", p_.v, by_value, access_)
      .input("g", p_.g, by_key, access_)
      .input("beta", p_.beta, by_value, access_)
      .input("erase", p_.erase, by_key, access_)
      .input("write", p_.write, by_value, access_)
      .input("value_decay", p_.value_decay, by_value, access_)
      .input("a_log", p_.a_log, {p_.value_heads})
      .input("dt_bias", p_.dt_bias, {p_.value_heads, p_.key_dim})
      .output("o", p_.o, by_value, access_)
      .output("carried", carried, {groups(1), slice_size()}, access_);
  add_pool(launch, "initial_state", p_.initial_state, sequences.initial_slots, /*output=*/false);
  add_pool(launch, "final_state", p_.final_state, sequences.final_slots, /*output=*/true);
  return launch;
}

}  // namespace dk::delta_rule
