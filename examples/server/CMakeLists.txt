# It also builds as a project of its own, against an installed Cleave:
#   cmake -S examples/server -B build/server -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/server
cmake_minimum_required(VERSION 3.25)
project(CleaveServer LANGUAGES CXX)

if(NOT TARGET Cleave::cleave)
  foreach(package Cleave nlohmann_json CLI11)
    find_package(${package} REQUIRED)
  endforeach()
endif()
find_package(Threads REQUIRED)
find_package(httplib QUIET)
if(NOT httplib_FOUND)  # Debian's package has no CMake files.
  find_package(PkgConfig QUIET)
  if(PkgConfig_FOUND)
    pkg_check_modules(httplib QUIET IMPORTED_TARGET cpp-httplib)
  endif()
  if(NOT httplib_FOUND)
    message(WARNING "The server example is left out: it needs cpp-httplib, which Debian has as libcpp-httplib-dev.")
    return()
  endif()
  add_library(httplib::httplib ALIAS PkgConfig::httplib)
endif()

add_executable(serve serve.cpp routes.cpp service.cpp generator.cpp metrics.cpp protocol.cpp)
target_link_libraries(serve PRIVATE Cleave::cleave httplib::httplib nlohmann_json::nlohmann_json CLI11::CLI11 Threads::Threads)
# With the default of 5, clients that connect at once would wait for seconds.
target_compile_definitions(serve PRIVATE CPPHTTPLIB_LISTEN_BACKLOG=1024)
target_compile_options(serve PRIVATE $<$<CONFIG:Release>:-O1>)
