// Declares what the convolution's shaders share with those of its backward pass.
#pragma once

#include <cstdint>
#include <string_view>

#include "ops/causal_conv/problem.h"
#include "platform/webgpu/launch.h"

namespace dk::causal_conv {

inline constexpr int kWebGpuThreads = 128;

// Declines filters and states so wide that a thread's loops could be cut short.
Verdict supports_on_webgpu(int64_t width, int64_t columns);

// What channel.wgsl needs.
webgpu::Launch declare_channel(const Problem& p, const Context& context, std::string_view shader);

// Whether blocks.wgsl takes the call.
Verdict supports_blocks(const Problem& p, const Context& context);

inline bool is_along_tokens(const Problem& p) { return p.x.stride[1] == 1 && p.x.stride[2] != 1; }

struct BlockWork {
  View<3> paired, result, second_result;
  int64_t blocks;  // Of four tokens, in a tile
  int64_t parts;   // The threads that have the same four channels
};

// What blocks.wgsl needs, and its grid.
webgpu::Launch declare_blocks(const Problem& p, const Context& context, std::string_view shader,
                              const BlockWork& work);
int64_t block_groups(const Problem& p, int64_t parts);

}  // namespace dk::causal_conv
