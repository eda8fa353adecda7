add_executable(grouping_bench grouping_bench.cpp)
target_link_libraries(grouping_bench PRIVATE cleave_partition_objects)

add_executable(check_support check_support.cpp)
target_include_directories(check_support PRIVATE "${PROJECT_SOURCE_DIR}/test")
target_link_libraries(check_support PUBLIC cleave_cli_objects)
cleave_use_torch(check_support)

foreach(name pruning_bench batching_bench)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PUBLIC cleave_api_objects)
  cleave_use_torch(${name})
endforeach()

# It is compiled for the widest instruction set that this machine has, as one of the kernels is.
file(READ /proc/cpuinfo processor LIMIT 8192)
add_executable(interpreter_bench interpreter_bench.cpp)
target_link_libraries(interpreter_bench PRIVATE cleave_kernels_objects)
if(processor MATCHES "avx512bw")
  cleave_instruction_set(interpreter_bench.cpp AVX512)
  target_compile_definitions(interpreter_bench PRIVATE CLEAVE_MACHINE=2)
elseif(processor MATCHES "avx2")
  cleave_instruction_set(interpreter_bench.cpp AVX2)
  target_compile_definitions(interpreter_bench PRIVATE CLEAVE_MACHINE=1)
else()
  cleave_instruction_set(interpreter_bench.cpp DEFAULT)
  target_compile_definitions(interpreter_bench PRIVATE CLEAVE_MACHINE=0)
endif()

add_executable(peak_bench peak_bench.cpp)
target_compile_options(peak_bench PRIVATE -march=native -ffp-contract=fast)

add_executable(placement_bench placement_bench.cpp host_pool.cpp workload.cpp)
target_link_libraries(placement_bench PRIVATE cleave_partition_objects nlohmann_json::nlohmann_json)

foreach(name strategy_bench scale_bench tight_fit_bench)
  add_executable(${name} ${name}.cpp)
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/test")
  target_link_libraries(${name} PRIVATE cleave_partition_objects cleave_views_objects nlohmann_json::nlohmann_json)
endforeach()

get_directory_property(programs BUILDSYSTEM_TARGETS)
add_custom_target(benchmarks DEPENDS ${programs})
