# Finds PJRT's C header, and the CPU plugin for the tests, in the wheel that ships them.
set(LAZULI_PJRT_INCLUDE_DIR "" CACHE PATH "The folder of pjrt_c_api.h; by default from the xla-cpu-pjrt wheel")
set(LAZULI_TEST_PLUGIN "" CACHE FILEPATH "The PJRT plugin for the C tests; by default from the xla-cpu-pjrt wheel")

# The result is not cached, because pip's build environment is at another path each time.
function(lazuli_find_in_wheel variable distribution path)
  if(${variable})
    return()
  endif()
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.metadata import distribution; print(distribution('${distribution}').locate_file('${path}'))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT EXISTS "${found}")
    message(FATAL_ERROR "${path} was not found. Run `pip install ${distribution}`, or set ${variable}.")
  endif()
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()

lazuli_find_in_wheel(LAZULI_PJRT_INCLUDE_DIR xla-cpu-pjrt xla_plugins/xla_cpu_pjrt/include)
if(LAZULI_TESTS)
  lazuli_find_in_wheel(LAZULI_TEST_PLUGIN xla-cpu-pjrt xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so)
endif()
