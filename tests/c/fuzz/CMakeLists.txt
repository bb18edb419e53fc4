# libFuzzer needs Clang, so this is built only on request. export_fuzzer.c says how.
file(GLOB base CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/base/*.c)
set(loader export/crc32.c export/json.c export/manifest.c export/signature.c export/verify.c export/weights.c
           tensor/layout.c)
list(TRANSFORM loader PREPEND ${PROJECT_SOURCE_DIR}/src/)

add_executable(export_fuzzer EXCLUDE_FROM_ALL export_fuzzer.c ${loader} ${base})
target_link_libraries(export_fuzzer PRIVATE lazuli_settings)
target_compile_options(export_fuzzer PRIVATE -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -g)
target_link_options(export_fuzzer PRIVATE -fsanitize=fuzzer,address,undefined)

# Or the linter would check each of the core's files twice.
set_target_properties(export_fuzzer PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
