# Each *_test.c is a program; every other file here is shared by them all.
file(GLOB tests CONFIGURE_DEPENDS *_test.c)
file(GLOB support CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM support ${tests})

add_library(test_support STATIC ${support})
target_link_libraries(test_support PUBLIC lazuli_core)
target_compile_definitions(test_support PUBLIC LZ_TEST_PLUGIN="${LAZULI_TEST_PLUGIN}")

foreach(source ${tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endforeach()
# The longest starts first, so that the others run beside it.
set_tests_properties(views_test PROPERTIES COST 100)

# Always built, so that the other builds and the linter keep them sound.
add_library(tsan_suppressions OBJECT tsan/suppressions.c)
target_link_libraries(tsan_suppressions PRIVATE lazuli_settings)
add_executable(planted_race tsan/planted_race.c)
target_link_libraries(planted_race PRIVATE test_support)

if(LAZULI_SANITIZE MATCHES thread)
  target_sources(test_support INTERFACE $<TARGET_OBJECTS:tsan_suppressions>)
  add_test(NAME planted_race COMMAND planted_race)
  set_tests_properties(planted_race PROPERTIES PASS_REGULAR_EXPRESSION "data race [^\n]* in lz_storage_set_bytes")
endif()
