include(GoogleTest)

function(cleave_tests name)
  list(TRANSFORM ARGN APPEND "/*.cpp")
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_executable(${name} ${sources})
  target_include_directories(${name} PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()

cleave_tests(planner_tests core cost partition)
target_link_libraries(planner_tests PRIVATE cleave_partition_objects)

cleave_tests(torch_tests support analysis transform kernels io api sim)
target_link_libraries(torch_tests PRIVATE GTest::gtest_main cleave_cli_objects cleave_sim)
cleave_use_torch(torch_tests)
