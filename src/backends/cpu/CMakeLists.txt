file(GLOB sources CONFIGURE_DEPENDS *.c kernels/*.c passes/*.c reference/*.c)
target_sources(lazuli_core PRIVATE ${sources} simd/supported.c)
# These change no result, and let loops that compare, round or take roots be vectorized.
file(GLOB reference_sources CONFIGURE_DEPENDS reference/*.c)
set_source_files_properties(${reference_sources} TARGET_DIRECTORY lazuli_core
                            PROPERTIES COMPILE_OPTIONS "-fno-math-errno;-fno-trapping-math")
set_property(SOURCE reference/exponential.c TARGET_DIRECTORY lazuli_core APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=fast)

file(GLOB simd_sources CONFIGURE_DEPENDS simd/*.c)
list(FILTER simd_sources EXCLUDE REGEX "/supported\\.c$")

# Builds simd/ for one vector width; simd/vec.h explains the arguments. Any others are compiler flags.
function(lazuli_add_simd name lanes panel_vectors)
  add_library(lazuli_simd_${name} OBJECT ${simd_sources})
  target_link_libraries(lazuli_simd_${name} PRIVATE lazuli_settings)
  target_compile_definitions(lazuli_simd_${name} PRIVATE LZ_SIMD_NAME=${name} LZ_LANES=${lanes}
                                                         LZ_PANEL_VECTORS=${panel_vectors})
  # The loops that matter are unrolled by hand; -O3 only multiplies the code.
  target_compile_options(lazuli_simd_${name} PRIVATE $<$<CONFIG:Release>:-O2> -ffp-contract=fast -fno-math-errno
                                                     -Wno-psabi $<$<C_COMPILER_ID:Clang>:-Wno-pass-failed> ${ARGN})
  target_sources(lazuli_core PRIVATE $<TARGET_OBJECTS:lazuli_simd_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  lazuli_add_simd(baseline 4 2)
  lazuli_add_simd(avx2 8 2 -mavx2 -mfma -mf16c)
  lazuli_add_simd(avx512 16 4 -mavx2 -mfma -mavx512f -mavx512dq -mavx512vl -mprefer-vector-width=512)
  set(simd_sources_of_a_width ${simd_sources})
  set(simd_sources simd/dots.c simd/multiply.c simd/pack.c simd/rearrange.c)
  lazuli_add_simd(pairs 16 4 -mavx2 -mfma -mavx512f -mavx512dq -mavx512vl -mavx512bf16 -DLZ_PAIRS)
  set(simd_sources simd/multiply_bytes.c)
  lazuli_add_simd(vnni 16 4 -mavx2 -mfma -mavx512f -mavx512dq -mavx512vl -mavx512bw -mavx512vnni -DLZ_VNNI)
  set(simd_sources ${simd_sources_of_a_width})
else()
  lazuli_add_simd(baseline 4 4)
endif()

# The other processors' widths and tiles, in instructions that this one has.
if(LAZULI_TESTS)
  lazuli_add_simd(like_avx512 16 4 -O0)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    lazuli_add_simd(like_other 4 4 -O0)
  else()
    lazuli_add_simd(like_other 8 2 -O0)
  endif()
  # They have no line of their own, so clang-tidy need not read each file twice more.
  set_target_properties(lazuli_simd_like_avx512 lazuli_simd_like_other PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()
