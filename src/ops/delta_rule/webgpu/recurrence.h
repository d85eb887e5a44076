// Plans and declares the launches of a shader that includes tokens.wgsl: the rule's or the mixer's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "ops/delta_rule/problem.h"
#include "platform/webgpu/launch.h"

namespace dk::delta_rule {

class WebGpuRecurrence {
 public:
  static Verdict supports(const Problem& p, const Context& context);
  // Whether it can move four elements at a time, with dtypes and gates compiled in.
  static Verdict supports_vectors(const Problem& p, const Context& context);
  // Declares the sequences and the sizes of the heads.
  static void add_heads(webgpu::Launch& launch, const Problem& p);

  WebGpuRecurrence(const Problem& p, const Context& context, bool vectors);

  // For the states of sequences that take several spans.
  [[nodiscard]] size_t workspace_bytes() const;
  [[nodiscard]] webgpu::Access access() const { return access_; }
  [[nodiscard]] int64_t spans() const;
  [[nodiscard]] int64_t groups(int64_t span) const;

  [[nodiscard]] webgpu::Launch declare(std::string_view shader, int64_t span,
                                       void* workspace) const;
  // Declares a pool with its axes as the shader takes them.
  void add_pool(webgpu::Launch& launch, std::string_view name, View<4> pool, int64_t slots,
                bool output) const;

 private:
  [[nodiscard]] int64_t carried_rows() const;
  [[nodiscard]] int64_t slice_size() const { return int64_t{16} * runs_ * threads_; }
  [[nodiscard]] int64_t slice_columns() const { return int64_t{4} * threads_ / lanes_; }
  [[nodiscard]] int64_t round_bytes() const;

  const Problem& p_;
  const Context& context_;
  bool software_;
  bool vectors_;
  webgpu::Access access_;
  int64_t span_tokens_;
  bool transposed_;
  bool channel_decay_;
  bool erases_;
  bool direct_;
  int lanes_;
  int runs_;
  int threads_;
  int round_;
  int64_t slices_;
};

}  // namespace dk::delta_rule
