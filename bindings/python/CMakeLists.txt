# The extension deltakern._native. A plain CMake build also gathers an importable package in
# <build>/python, so `PYTHONPATH=<build>/python` runs it with no install.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Without a distribution to name, the package is optional.
function(find_python_package result module distribution)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(u.find_spec('${module}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed AND distribution)
    message(FATAL_ERROR "DELTAKERN_PYTHON needs: ${Python_EXECUTABLE} -m pip install ${distribution}")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(nanobind_folder nanobind nanobind)
find_python_package(dlpack_folder tvm_ffi apache-tvm-ffi)
find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_folder}/cmake" NO_DEFAULT_PATH)

nanobind_add_module(_native NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS
  call.cpp errors.cpp framework.cpp kernels.cpp layer.cpp module.cpp plain_tensors.cpp
  runner.cpp tensor.cpp threads.cpp webgpu.cpp webgpu_layer.cpp xla.cpp
  ../common/attention_ops.cpp ../common/host.cpp ../common/ops.cpp ../xla/named_call.cpp)
target_include_directories(_native PRIVATE ..)
target_include_directories(_native SYSTEM PRIVATE "${dlpack_folder}/include")
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_native PRIVATE deltakern Threads::Threads ${CMAKE_DL_LIBS})

# jaxlib is here for its copy of XLA's FFI header alone, and has no wheels for some platforms.
find_python_package(jaxlib_folder jaxlib "")
set(xla_header "${jaxlib_folder}/include/xla/ffi/api/c_api.h")
if(EXISTS "${xla_header}")
  file(STRINGS "${xla_header}" xla_is_recent REGEX "define XLA_FFI_API_MINOR ([3-9]|[1-9][0-9])")
endif()
if(xla_is_recent)
  target_sources(_native PRIVATE ../xla/handler.cpp)
  target_include_directories(_native SYSTEM PRIVATE "${jaxlib_folder}/include")
  target_compile_definitions(_native PRIVATE DK_WITH_XLA)
else()
  message(STATUS "No recent jaxlib: deltakern.jax will have only its plain JAX forms")
endif()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Another deltakern or CUDA runtime in the process must not bind to the copies in here.
  set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
  file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: PyInit__native; local: *; };\n")
  target_link_options(_native PRIVATE LINKER:--version-script=${exports})
endif()

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION deltakern COMPONENT python)
  return()
endif()

set(sources "${PROJECT_SOURCE_DIR}/python/deltakern")
set(package "${PROJECT_BINARY_DIR}/python/deltakern")
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")

# Copies rather than links, so that the folder can be moved.
file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE "${sources}"
  "${sources}/*.py" "${sources}/*.pyi" "${sources}/py.typed")
foreach(file IN LISTS files)
  add_custom_command(OUTPUT "${package}/${file}" DEPENDS "${sources}/${file}"
    COMMAND "${CMAKE_COMMAND}" -E copy "${sources}/${file}" "${package}/${file}" VERBATIM)
endforeach()
list(TRANSFORM files PREPEND "${package}/")
add_custom_target(deltakern_python ALL DEPENDS ${files})
add_dependencies(deltakern_python _native)
