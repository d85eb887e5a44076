// Puts a pipeline's WGSL together: what the launch declares, the prelude, and the shader.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "platform/webgpu/launch.h"

namespace dk::webgpu {

struct EmbeddedShader {
  std::string_view path;
  std::string_view text;
};

// Every .wgsl file under src. Written by cmake/embed_shaders.cmake.
std::span<const EmbeddedShader> embedded_shaders();

// The parameters lie in this order: the launch's own, then each tensor's offset, dtype and strides.
std::string compose_source(const Launch::Declarations& declared, const Limits& limits);

}  // namespace dk::webgpu
