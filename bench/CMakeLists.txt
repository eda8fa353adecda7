add_executable(grouping_bench grouping_bench.cpp)
target_link_libraries(grouping_bench PRIVATE cleave_partition_objects)

add_executable(check_support check_support.cpp)
target_include_directories(check_support PRIVATE "${PROJECT_SOURCE_DIR}/test")
target_link_libraries(check_support PUBLIC cleave_cli_objects)
cleave_use_torch(check_support)
