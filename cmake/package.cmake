# Adds the shared library, and installs both libraries with their CMake and pkg-config files. They
# are the component `library`, which the wheel leaves out.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(generated ${PROJECT_BINARY_DIR}/package)
set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/deltakern)

# The shared library is the static one linked whole, so nothing compiles twice.
file(CONFIGURE OUTPUT ${generated}/empty.cpp CONTENT "")
add_library(deltakern_shared SHARED ${generated}/empty.cpp)
target_link_libraries(deltakern_shared PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,deltakern>)
set_target_properties(deltakern_shared PROPERTIES OUTPUT_NAME deltakern EXPORT_NAME deltakern
  VERSION ${PROJECT_VERSION} SOVERSION 0)  # No release breaks the ABI.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Only the C ABI is exported. The pool's threads outlive a dlclose, so their code must too.
  file(CONFIGURE OUTPUT ${generated}/exports.map CONTENT "{ global: dk_*; local: *; };\n")
  target_link_options(deltakern_shared PRIVATE
    LINKER:--version-script=${generated}/exports.map LINKER:--no-undefined LINKER:-z,nodelete)
endif()

# A program in C or Rust must be told of the C++ runtime.
set(cxx_runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(REMOVE_ITEM cxx_runtime ${CMAKE_C_IMPLICIT_LINK_LIBRARIES})
foreach(library IN LISTS cxx_runtime)
  target_link_libraries(deltakern INTERFACE $<INSTALL_INTERFACE:${library}>)
endforeach()
set_target_properties(deltakern PROPERTIES EXPORT_NAME static)

set(private_libs ${cxx_runtime} pthread ${CMAKE_DL_LIBS})
list(TRANSFORM private_libs PREPEND -l)
set(with_cuda OFF)
if(TARGET deltakern_cuda_runtime)
  set(with_cuda ON)
  get_target_property(cudart CUDA::cudart_static IMPORTED_LOCATION)
  cmake_path(GET cudart PARENT_PATH cudart_dir)
  list(PREPEND private_libs -L${cudart_dir} -lcudart_static -lrt)
endif()
list(JOIN private_libs " " private_libs)

foreach(target deltakern deltakern_shared)
  install(TARGETS ${target} EXPORT ${target}_targets COMPONENT library
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT ${target}_targets NAMESPACE deltakern:: DESTINATION ${config_dir}
    COMPONENT library)
endforeach()
install(DIRECTORY include/deltakern TYPE INCLUDE COMPONENT library)
install(FILES LICENSE TYPE DOC COMPONENT library)

configure_package_config_file(cmake/deltakern-config.cmake.in ${generated}/deltakern-config.cmake
  INSTALL_DESTINATION ${config_dir} NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(${generated}/deltakern-config-version.cmake
  COMPATIBILITY AnyNewerVersion)
install(FILES ${generated}/deltakern-config.cmake ${generated}/deltakern-config-version.cmake
  DESTINATION ${config_dir} COMPONENT library)

# Paths are relative to the .pc file, so that the installed tree can move.
file(RELATIVE_PATH includedir_from_libdir
  ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
foreach(name deltakern deltakern-static)
  configure_file(cmake/${name}.pc.in ${generated}/${name}.pc @ONLY)
  install(FILES ${generated}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
    COMPONENT library)
endforeach()
