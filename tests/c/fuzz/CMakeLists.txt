# libFuzzer needs Clang, so these are built only on request. README.md says how.
foreach(name export_fuzzer calls_fuzzer)
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.c)
  target_link_libraries(${name} PRIVATE lazuli_core)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endforeach()
