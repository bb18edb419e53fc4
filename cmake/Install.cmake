# Installs liblazuli for C programs: its header, a CMake config, a pkg-config file and the CPU plugin. The prefix can
# be moved afterwards.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

option(LAZULI_INSTALL_PLUGIN "Install a copy of the CPU plugin, for lz_runtime_find_plugin to find" ON)

# Before 1.0 a minor release may change the ABI.
set_target_properties(lazuli PROPERTIES VERSION ${PROJECT_VERSION}
                                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
install(TARGETS lazuli EXPORT lazuli INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/lazuli)
install(EXPORT lazuli NAMESPACE lazuli:: FILE lazuliConfig.cmake DESTINATION ${config_folder})
write_basic_package_version_file(lazuliConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/lazuliConfigVersion.cmake DESTINATION ${config_folder})

file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/lazuli.pc.in lazuli.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/lazuli.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# In the wheel it lies beside the folder of its header. A build that was given only a header has none.
if(LAZULI_INSTALL_PLUGIN)
  install(PROGRAMS ${LAZULI_PJRT_INCLUDE_DIR}/../xla_cpu_pjrt.so DESTINATION ${CMAKE_INSTALL_LIBDIR}/lazuli OPTIONAL)
endif()
