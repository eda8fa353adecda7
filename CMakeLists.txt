cmake_minimum_required(VERSION 3.25)
project(Cleave VERSION 0.1.0 LANGUAGES CXX)

option(CLEAVE_TESTS "Build the tests, the benchmarks and the examples" OFF)
option(CLEAVE_WERROR "Treat warnings as errors" OFF)
set(CLEAVE_SANITIZE "" CACHE STRING "For -fsanitize, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_subdirectory(third_party)

# Each file that includes LibTorch or fmt pays seconds for their templates, so a target's files are compiled as one unit
# that pays once. Names in anonymous namespaces must therefore differ within a target.
option(CMAKE_UNITY_BUILD "Compile each target as one unit" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0 CACHE STRING "The most files in a unit, or 0 for no limit")
set(CMAKE_UNITY_BUILD_RELOCATABLE ON) # From CMake 4, units name files by relative paths, which ccache can share.

add_compile_options(-Wall -Wextra $<$<BOOL:${CLEAVE_WERROR}>:-Werror>)
if(CLEAVE_SANITIZE)
  # LibTorch does not export the type information that vptr needs.
  add_compile_options(-fsanitize=${CLEAVE_SANITIZE} -fno-sanitize=vptr -fno-sanitize-recover=all -O1 -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${CLEAVE_SANITIZE})
endif()
add_subdirectory(csrc)
add_subdirectory(python)
include(cmake/install.cmake)

if(CLEAVE_TESTS)
  enable_testing()
  add_subdirectory(bench EXCLUDE_FROM_ALL)
  add_subdirectory(examples)
  add_subdirectory(test)
endif()
