# A project of its own, against an installed Cleave:
#   cmake -S examples/server -B build/server -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/server
cmake_minimum_required(VERSION 3.25)
project(CleaveServer LANGUAGES CXX)

if(NOT TARGET Cleave::cleave)
  find_package(Cleave REQUIRED)
endif()
find_package(Threads REQUIRED)

add_executable(serve serve.cpp)
target_link_libraries(serve PRIVATE Cleave::cleave Threads::Threads)
