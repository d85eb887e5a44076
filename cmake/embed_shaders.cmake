# Writes the WGSL files under ROOT that SHADERS lists into OUTPUT, as platform/webgpu/source.h's table.
set(entries "")
foreach(shader IN LISTS SHADERS)
  file(READ ${ROOT}/${shader} text)
  string(APPEND entries "    {\"${shader}\", R\"wgsl(${text})wgsl\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"platform/webgpu/source.h\"

std::span<const dk::webgpu::EmbeddedShader> dk::webgpu::embedded_shaders() {
  static constexpr EmbeddedShader kShaders[] = {\n${entries}  };
  return kShaders;
}
")
