# A project of its own, built against an installed liblazuli. See docs/export.md.
cmake_minimum_required(VERSION 3.20)
project(lazuli_examples LANGUAGES C)

find_package(lazuli 0.1 CONFIG REQUIRED)

foreach(example embed_tokens fit_line run_resnet)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE lazuli::lazuli)
endforeach()
