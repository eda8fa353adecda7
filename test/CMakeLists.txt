include(GoogleTest)

function(cleave_tests name)
  list(TRANSFORM ARGN APPEND "/*.cpp")
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_executable(${name} ${sources})
  target_include_directories(${name} PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES LABELS ${name})
endfunction()

cleave_tests(planner_tests support graph cost partition planner views)
target_link_libraries(planner_tests PRIVATE cleave_planner_objects cleave_views_objects)

# The queues and workers run under ThreadSanitizer, where the compiler has it and the system lets it start.
include(CheckCXXSourceRuns)
set(CMAKE_REQUIRED_FLAGS -fsanitize=thread)
check_cxx_source_runs("int main() {}" CLEAVE_HAS_TSAN)
cleave_tests(scheduler_tests runtime/scheduler)
target_sources(scheduler_tests PRIVATE ../csrc/runtime/executor/scheduler.cpp ../csrc/runtime/executor/batcher.cpp
  ../csrc/support/interrupt.cpp)
target_include_directories(scheduler_tests PRIVATE ../csrc ../include)
target_link_libraries(scheduler_tests PRIVATE cleave_fmt)
if(CLEAVE_HAS_TSAN AND NOT CLEAVE_SANITIZE)
  target_compile_options(scheduler_tests PRIVATE -fsanitize=thread -g -O1)
  target_link_options(scheduler_tests PRIVATE -fsanitize=thread)
endif()

cleave_tests(torch_tests helpers ir alias frontend kernels transform archive runtime api sim)
target_link_libraries(torch_tests PRIVATE GTest::gtest_main cleave_cli_objects cleave_sim)
cleave_use_torch(torch_tests)
set_target_properties(torch_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 8)

# It links only with libFuzzer. Its sources are listed, as the libraries that hold them take long to instrument.
if(CLEAVE_SANITIZE MATCHES "fuzzer")
  file(GLOB sources ../csrc/support/*.cpp ../csrc/graph/*.cpp ../csrc/views/*.cpp ../csrc/plan/*_json.cpp
    ../csrc/plan/edits.cpp ../csrc/plan/modules.cpp ../csrc/frontend/config_json.cpp ../csrc/frontend/inputs.cpp)
  add_executable(fuzz_parsers fuzz/parsers.cpp ${sources})
  set_target_properties(fuzz_parsers PROPERTIES UNITY_BUILD OFF)
  # LibTorch may bring a newer standard library than Clang links with.
  target_link_options(fuzz_parsers PRIVATE -fsanitize=fuzzer -Wl,--allow-shlib-undefined)
else()
  add_library(fuzz_parsers OBJECT EXCLUDE_FROM_ALL fuzz/parsers.cpp)
endif()
target_include_directories(fuzz_parsers PRIVATE ../csrc ../include "${PROJECT_BINARY_DIR}/csrc/generated")
target_link_libraries(fuzz_parsers PRIVATE Cleave::torch cleave_fmt cleave_unicode nlohmann_json::nlohmann_json)
