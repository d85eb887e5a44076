# Builds against an installed deltakern. Give its place in CMAKE_PREFIX_PATH.
cmake_minimum_required(VERSION 3.18)
project(serve LANGUAGES C)

find_package(deltakern 0.1 REQUIRED COMPONENTS static)

add_executable(serve serve.c)
target_link_libraries(serve PRIVATE deltakern::deltakern m)

add_executable(serve_static serve.c)
target_link_libraries(serve_static PRIVATE deltakern::static m)
