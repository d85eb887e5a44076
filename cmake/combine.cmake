# Compiles several sources as one. Most of a file's time goes to headers, which are then parsed and
# instantiated once for many. For checks only: it hides a missing #include, and rebuilds more.
option(DELTAKERN_COMBINE_HOST "Compile several host sources at a time" OFF)
option(DELTAKERN_COMBINE_CUDA "Compile several CUDA sources at a time" OFF)

# Replaces the list `sources` with files named <unit>.<suffix> that include them. A source with
# options of its own stays apart.
function(deltakern_combine sources suffix)
  foreach(source IN LISTS ${sources})
    get_source_file_property(options ${source} COMPILE_OPTIONS)
    if(options)
      list(APPEND combined ${source})
      continue()
    endif()
    file(STRINGS ${source} namespace REGEX "^namespace [a-z]" LIMIT_COUNT 1)
    string(REGEX REPLACE "^namespace | .*" "" namespace "${namespace}")
    # Ops repeat names such as `run` from file to file, so there a unit takes only one file of each
    # namespace. Elsewhere it takes a folder.
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME unit)
    if(source MATCHES "/src/ops/")
      string(MAKE_C_IDENTIFIER "${namespace}" key)
      list(APPEND seen_${key} ${source})
      list(LENGTH seen_${key} count)
      set(unit ops_${count})
    endif()
    list(APPEND units ${unit})
    list(APPEND members_${unit} "${namespace} ${source}")
  endforeach()
  list(REMOVE_DUPLICATES units)
  foreach(unit IN LISTS units)
    # Inner namespaces first, so that they do not see the private names of outer ones.
    list(SORT members_${unit} ORDER DESCENDING)
    list(TRANSFORM members_${unit} REPLACE "^[^ ]* (.*)" "#include \"\\1\"\n")
    list(JOIN members_${unit} "" text)
    set(output ${CMAKE_CURRENT_BINARY_DIR}/combined/${unit}.${suffix})
    file(CONFIGURE OUTPUT ${output} CONTENT "${text}" @ONLY)
    list(APPEND combined ${output})
  endforeach()
  set(${sources} ${combined} PARENT_SCOPE)
endfunction()

if(DELTAKERN_COMBINE_HOST)
  # GCC takes an included source for a header, whose classes should not hold private types.
  target_compile_options(deltakern_options INTERFACE
    $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endif()
