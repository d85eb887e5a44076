# Joins test files into a few large ones. Most of a test file's time goes to GoogleTest and the
# standard library, which are then parsed and instantiated once for many. Unlike in a plain unity
# build, each file gets a namespace of its own, so names cannot clash.

if(CMAKE_SCRIPT_MODE_FILE)  # Writes OUTPUT from SOURCES.
  file(WRITE ${OUTPUT} "")
  foreach(source IN LISTS SOURCES)
    get_filename_component(name ${source} NAME_WE)
    file(READ ${source} text)
    string(REPLACE "\nnamespace {\n" "\nnamespace { namespace ${name} {\n" text "${text}")
    string(REPLACE "\n}  // namespace\n" "\n}}\n" text "${text}")
    file(APPEND ${OUTPUT} "#line 1 \"${source}\"\n${text}")
  endforeach()
  return()
endif()

# Replaces the sources in `files` with files of up to 12 each, compiled with the remaining arguments.
function(deltakern_join_files result name files)
  set(joined ${${result}})
  while(files)
    list(SUBLIST files 0 12 batch)
    list(REMOVE_ITEM files ${batch})
    list(REMOVE_ITEM joined ${batch})
    list(LENGTH files left)
    set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}_${left}.cpp)
    add_custom_command(OUTPUT ${output} DEPENDS ${batch} ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
      COMMAND ${CMAKE_COMMAND} -DOUTPUT=${output} "-DSOURCES=${batch}"
        -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE} VERBATIM)
    set_source_files_properties(${output} PROPERTIES COMPILE_OPTIONS "${ARGN}")
    list(PREPEND joined ${output})
  endwhile()
  set(${result} ${joined} PARENT_SCOPE)
endfunction()

# Joins those of the list `sources` that lie wholly in one anonymous namespace of dk::test or
# dk::abi_test. Both reach the library only through its ABI, so they need no optimisation.
function(deltakern_combine_tests sources)
  foreach(source IN LISTS ${sources})
    file(READ ${source} text)
    string(REGEX MATCHALL "\n(}  // )?namespace[^\n]*" lines "${text}")
    list(LENGTH lines count)
    if(count EQUAL 4 AND text MATCHES "\n}  // namespace\n}  // namespace dk::(test|abi_test)\n")
      list(APPEND in_${CMAKE_MATCH_1} ${source})
    endif()
  endforeach()
  deltakern_join_files(${sources} kernel_tests "${in_test}" -O0 -fno-sanitize=all)
  # These hold deltakern.hpp's code, so they keep their sanitizers.
  deltakern_join_files(${sources} abi_tests "${in_abi_test}" -O0)
  set(joined ${${sources}})
  list(FILTER joined INCLUDE REGEX "_tests_[0-9]+\\.cpp$")
  add_custom_target(deltakern_joined_tests DEPENDS ${joined})  # For scripts/lint
  set(${sources} ${${sources}} PARENT_SCOPE)
endfunction()
