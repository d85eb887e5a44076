# The WebGPU back end. Its rows are always built. Only platform/webgpu/native needs the headers of
# wgpu-native, and without them the back end reports that it is unavailable.
set(DELTAKERN_WGPU_HEADERS AUTO CACHE STRING
  "The folder of wgpu-native's wgpu.h and webgpu.h, AUTO for Python's wgpu package, or OFF")
set(wgpu_major_version 29)

set(wgpu_headers ${DELTAKERN_WGPU_HEADERS})
if(wgpu_headers STREQUAL "AUTO")
  set(wgpu_headers OFF)
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(u.find_spec('wgpu').submodule_search_locations[0])"
    OUTPUT_VARIABLE wgpu_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(version_file ${wgpu_package}/backends/wgpu_native/__init__.py)
  if(EXISTS ${version_file})
    file(STRINGS ${version_file} version_fits REGEX "^__version__ = \"${wgpu_major_version}\\.")
    if(version_fits)
      set(wgpu_headers ${wgpu_package}/resources)
    endif()
  endif()
elseif(wgpu_headers AND NOT EXISTS ${wgpu_headers}/wgpu.h)
  message(FATAL_ERROR "DELTAKERN_WGPU_HEADERS: ${wgpu_headers} has no wgpu.h")
endif()

set(native ${PROJECT_SOURCE_DIR}/src/platform/webgpu/native)
if(wgpu_headers)
  message(STATUS "WebGPU: headers in ${wgpu_headers}")
  set(native_sources ${native}/driver.cpp ${native}/library.cpp)
  set_source_files_properties(${native_sources} PROPERTIES
    COMPILE_OPTIONS "-isystem;${wgpu_headers}"
    COMPILE_DEFINITIONS DK_WGPU_MAJOR_VERSION=${wgpu_major_version})
else()
  message(STATUS "WebGPU: off, with no headers of wgpu-native ${wgpu_major_version}")
  set(native_sources ${native}/absent.cpp)
endif()

file(GLOB webgpu_sources CONFIGURE_DEPENDS src/platform/webgpu/*.cpp src/ops/*/webgpu/*.cpp)
if(DELTAKERN_COMBINE_HOST)
  deltakern_combine(webgpu_sources webgpu.cpp)
endif()
file(GLOB shaders CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src
  src/platform/webgpu/*.wgsl src/ops/*/webgpu/*.wgsl)
list(TRANSFORM shaders PREPEND ${PROJECT_SOURCE_DIR}/src/ OUTPUT_VARIABLE shader_files)
set(embedded ${PROJECT_BINARY_DIR}/embedded_shaders.cpp)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src "-DSHADERS=${shaders}"
    -DOUTPUT=${embedded} -P ${CMAKE_CURRENT_LIST_DIR}/embed_shaders.cmake
  DEPENDS ${shader_files} ${CMAKE_CURRENT_LIST_DIR}/embed_shaders.cmake
  COMMENT "Embedding the shaders" VERBATIM)

target_sources(deltakern PRIVATE ${webgpu_sources} ${native_sources} ${embedded})
