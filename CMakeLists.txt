cmake_minimum_required(VERSION 3.20)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(lazuli VERSION ${version} LANGUAGES C)

option(LAZULI_TESTS "Build the C tests" OFF)
set(LAZULI_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(CMAKE_C_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_C_COMPILER_LAUNCHER)
  set(CMAKE_C_COMPILER_LAUNCHER "")
endif()

include(cmake/XlaHeaders.cmake)
find_package(Threads REQUIRED)

# What every C file of the project is compiled with.
add_library(lazuli_settings INTERFACE)
target_include_directories(lazuli_settings INTERFACE include src)
target_include_directories(lazuli_settings SYSTEM INTERFACE ${LAZULI_PJRT_INCLUDE_DIR})
target_compile_definitions(lazuli_settings INTERFACE _GNU_SOURCE)
target_compile_options(lazuli_settings INTERFACE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
                                                 -Werror=implicit-function-declaration)
target_link_libraries(lazuli_settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS} m)
# GCC would clear and copy each shape with a string instruction, which takes longer to start than stores to finish.
if(CMAKE_C_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND CMAKE_BUILD_TYPE STREQUAL Release)
  target_compile_options(lazuli_settings INTERFACE -mstringop-strategy=libcall)
endif()
if(LAZULI_SANITIZE)
  # Reports need only line numbers, and the rest is slow to make.

  target_compile_options(lazuli_settings INTERFACE -fsanitize=${LAZULI_SANITIZE} -fno-sanitize-recover=all -g1)
  target_link_options(lazuli_settings INTERFACE -fsanitize=${LAZULI_SANITIZE})
endif()

# Static, so that the C tests reach what the shared library hides.
add_library(lazuli_core STATIC)
target_link_libraries(lazuli_core PUBLIC lazuli_settings)
# Each operation rounds, as on x86-64, also where every processor can fuse two.
target_compile_options(lazuli_core PRIVATE -ffp-contract=off)
foreach(layer base ir tensor padding runtime diagnostics backends/xla ops export api)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${layer}/*.c)
  target_sources(lazuli_core PRIVATE ${sources})
endforeach()
add_subdirectory(src/backends/cpu)

file(CONFIGURE OUTPUT shared.c CONTENT "#include \"lazuli.h\"\n")
add_library(lazuli SHARED ${CMAKE_CURRENT_BINARY_DIR}/shared.c)
target_link_libraries(lazuli PRIVATE -Wl,--whole-archive lazuli_core -Wl,--no-whole-archive -Wl,--no-undefined)

if(SKBUILD)
  include(cmake/Wheel.cmake)
else()
  include(cmake/Install.cmake)
endif()

if(LAZULI_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
  add_subdirectory(tests/c/fuzz)
  target_compile_definitions(export_test PRIVATE LZ_TEST_EXPORTS="${PROJECT_SOURCE_DIR}/tests/exports")
endif()
