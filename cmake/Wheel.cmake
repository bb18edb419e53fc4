# Fills a wheel's lazuli/native: the core, the adapter as source for any torch, and the adapter built for some.
set(LAZULI_PREBUILD_FOR "" CACHE STRING "A list of Python programs; the wheel carries an adapter for the torch of each")

install(TARGETS lazuli LIBRARY DESTINATION lazuli/native)
install(FILES include/lazuli.h DESTINATION lazuli/native)
install(DIRECTORY adapter DESTINATION lazuli/native)

# From the files that were just installed, so that none is stale. What a first import has cached is not built again.
foreach(python IN LISTS LAZULI_PREBUILD_FOR)
  install(CODE "
    execute_process(
      COMMAND [[${CMAKE_COMMAND}]] -E env [[PYTHONPATH=${PROJECT_SOURCE_DIR}/python]]
              [[${python}]] -m lazuli._prebuilt \"\${CMAKE_INSTALL_PREFIX}/lazuli/native\"
      WORKING_DIRECTORY [[${PROJECT_SOURCE_DIR}]] COMMAND_ERROR_IS_FATAL ANY)")
endforeach()
