# The fuzz target, and the tests of concurrent calls. docs/stress.md describes them.
file(GLOB scene_sources CONFIGURE_DEPENDS buffers.cpp mutations.cpp recipes*.cpp scene.cpp trial.cpp)
file(GLOB target_sources allocation.cpp checkpoint.cpp target.cpp)
if(DELTAKERN_COMBINE_HOST)
  deltakern_combine(scene_sources cpp)
  deltakern_combine(target_sources target.cpp)
endif()

add_library(deltakern_scenes OBJECT ${scene_sources})
target_link_libraries(deltakern_scenes PUBLIC deltakern deltakern_options Threads::Threads)
# ASan, UBSan and coverage are for the library. Recipes multiply huge sizes, which may wrap.
target_compile_options(deltakern_scenes PUBLIC -O1 -fwrapv -fno-sanitize=address,undefined
  $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize-coverage=inline-8bit-counters,pc-table>)

add_library(deltakern_fuzz_target OBJECT ${target_sources})
target_link_libraries(deltakern_fuzz_target PUBLIC deltakern_scenes)

add_executable(deltakern_fuzz)
target_link_libraries(deltakern_fuzz PRIVATE deltakern_fuzz_target deltakern_scenes)
target_link_options(deltakern_fuzz PRIVATE -fsanitize=fuzzer)

add_executable(deltakern_fuzz_seeded seeded.cpp)
target_link_libraries(deltakern_fuzz_seeded PRIVATE deltakern_fuzz_target deltakern_scenes)

add_executable(deltakern_races races.cpp)
target_link_libraries(deltakern_races PRIVATE deltakern_scenes)

# It has its own copy of the pool, under ThreadSanitizer whatever the rest of the tree is built with.
set(pool_sources cores.cpp shares.cpp tasks.cpp threads.cpp)
list(TRANSFORM pool_sources PREPEND ${PROJECT_SOURCE_DIR}/src/platform/cpu/)
add_executable(deltakern_pool_races pool_races.cpp ${pool_sources})
target_link_libraries(deltakern_pool_races PRIVATE
  deltakern_options Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(deltakern_pool_races PRIVATE -fno-sanitize=all -fsanitize=thread)
target_link_options(deltakern_pool_races PRIVATE -fno-sanitize=all -fsanitize=thread)
# Tools must find each library source with the library's own flags.
set_target_properties(deltakern_pool_races PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
