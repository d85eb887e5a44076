// The launches that linear attention and its gradients share on WebGPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/linear_attention/scan.h"
#include "platform/webgpu/launch.h"

namespace dk::linear_attention::wgsl {

// Workgroups that fill a large GPU. WebGPU does not tell an adapter's size.
inline constexpr int64_t kFullGrid = 1024;

// With an axis of size 1 inserted at `axis`.
View<5> with_axis(const View<4>& view, int axis);

// The most workspace that is spent on running more workgroups at once.
int64_t spare_bytes(const Context& context);

// Declares `gate`, which is g or the multiplier, and params.gate_is_log.
void add_gate(webgpu::Launch& launch, const Problem& p);
// Declares the order of a token's steps for steps.wgsl.
void add_order(webgpu::Launch& launch, const Context& context, bool reads_first, bool decays_last,
               bool tuned);

// Dense fp32 terms of a result, in the workspace.
struct Terms {
  int64_t parts = 0;
  int64_t batch = 0;
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t width = 0;
  size_t begin = 0;  // In bytes

  [[nodiscard]] int64_t outputs() const { return batch * tokens * heads * width; }
  [[nodiscard]] size_t end() const;
  [[nodiscard]] View<5> view(const Context& context) const;

  // Writes their sums over the parts, and zeros for tokens of no sequence.
  void add_up(const Context& context, const Sequences& sequences, const View<4>& out) const;
  // The same, for one number for each head.
  void add_up(const Context& context, const View<1>& out) const;
};

size_t workspace_bytes(const Problem& p, const Context& context, const recurrent::Job& job);
void run(const Problem& p, const Context& context, const recurrent::Job& job);

}  // namespace dk::linear_attention::wgsl
