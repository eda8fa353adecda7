# A project of its own, against an installed Cleave:
#   cmake -S examples/project -B build/project -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/project
cmake_minimum_required(VERSION 3.25)
project(CleaveProject LANGUAGES CXX)

if(NOT TARGET Cleave::cleave)
  find_package(Cleave REQUIRED)
endif()

add_executable(embed embed.cpp)
target_link_libraries(embed PRIVATE Cleave::cleave)
