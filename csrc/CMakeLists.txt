# One library a folder. Each sees the headers of only the folders that it names in USES, and of those that they use,
# so an include against the order of the design does not compile.
function(cleave_folder path)
  cmake_parse_arguments(PARSE_ARGV 1 folder "TORCH" "" "USES")
  cmake_path(GET path FILENAME name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/${path}" "${path}/*.cpp")
  list(FILTER sources EXCLUDE REGEX "^(main\\.cpp|bindings/|export/|shard/)")
  list(TRANSFORM sources PREPEND "${path}/")
  set(headers "${PROJECT_BINARY_DIR}/headers/${name}")
  file(MAKE_DIRECTORY "${headers}")
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/${path}" "${headers}/${name}" SYMBOLIC)
  add_library(cleave_${name}_objects STATIC ${sources})
  target_include_directories(cleave_${name}_objects PUBLIC "${headers}" "${PROJECT_SOURCE_DIR}/include")
  list(TRANSFORM folder_USES REPLACE "(.+)" "cleave_\\1_objects")
  target_link_libraries(cleave_${name}_objects PUBLIC ${folder_USES} cleave_fmt)
  if(folder_TORCH)
    cleave_use_torch(cleave_${name}_objects)
  endif()
endfunction()

# LibTorch's headers take most of a file's compile time, so they are compiled once. Code that walks its graphs gains
# nothing from more than -O1.
file(CONFIGURE OUTPUT pch.cpp CONTENT "")
add_library(cleave_pch OBJECT "${CMAKE_CURRENT_BINARY_DIR}/pch.cpp")
target_link_libraries(cleave_pch PRIVATE Cleave::torch cleave_fmt)
target_compile_options(cleave_pch PRIVATE $<$<CONFIG:Release>:-O1>)
target_precompile_headers(cleave_pch PRIVATE <torch/csrc/jit/api/module.h> <torch/csrc/jit/ir/ir.h> <fmt/format.h>)

# GCC's precompiled header differs from one build to the next. With pch_external_checksum, ccache hashes this file in
# its place: the same headers, preprocessed.
set(pch "${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/cleave_pch.dir/cmake_pch.hxx")
add_custom_command(OUTPUT "${pch}.gch.sum" DEPENDS "$<TARGET_OBJECTS:cleave_pch>" COMMAND_EXPAND_LISTS VERBATIM
  COMMAND "${CMAKE_CXX_COMPILER}" -std=c++20 -xc++ -E -P -dD -w "${pch}" -o "${pch}.gch.sum"
    "-I$<JOIN:$<TARGET_PROPERTY:cleave_pch,INCLUDE_DIRECTORIES>,;-I>")
add_custom_target(cleave_pch_checksum DEPENDS "${pch}.gch.sum")

function(cleave_use_torch target)
  if(CMAKE_CXX_COMPILER_LAUNCHER)
    add_dependencies(${target} cleave_pch_checksum)
  endif()
  target_link_libraries(${target} PUBLIC Cleave::torch cleave_fmt)
  # An executable would get -fPIE, which the precompiled header was not built with.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1> -fPIC)
  target_precompile_headers(${target} REUSE_FROM cleave_pch)
endfunction()

cleave_folder(support)
cleave_folder(graph USES support)
cleave_folder(cost USES graph)
cleave_folder(partition USES cost)
cleave_folder(plan USES cost)
cleave_folder(planner USES partition plan)
cleave_folder(views USES plan)
cleave_folder(cuda TORCH)
cleave_folder(ir TORCH USES support)
cleave_folder(alias TORCH USES ir graph)
cleave_folder(frontend/export TORCH USES alias)
cleave_folder(frontend TORCH USES plan export cuda)
cleave_folder(kernels TORCH USES ir)
cleave_folder(transform/shard TORCH USES planner frontend)
cleave_folder(transform TORCH USES shard kernels)
cleave_folder(archive TORCH USES transform)
cleave_folder(runtime TORCH USES transform)
cleave_folder(api TORCH USES views archive runtime)
# What registers itself when it is loaded. Only libcleave.so has it, not the command or the tests.
cleave_folder(api/bindings TORCH USES api)
cleave_folder(sim TORCH USES cuda graph)
cleave_folder(cli TORCH USES api)
foreach(name IN ITEMS support plan planner views)
  target_compile_options(cleave_${name}_objects PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()
target_link_libraries(cleave_kernels_objects PUBLIC cleave_sleef)
target_link_libraries(cleave_runtime_objects PRIVATE cleave_gloo)
target_link_libraries(cleave_support_objects PUBLIC nlohmann_json::nlohmann_json PRIVATE cleave_unicode)
target_link_libraries(cleave_frontend_objects PUBLIC ${CMAKE_DL_LIBS})

# The report's page, with its style and its scripts, as one string.
foreach(part IN ITEMS page.css charts.js tree.js page.html)
  file(READ "views/page/${part}" text)
  string(CONFIGURE "${text}" "${part}" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "views/page/${part}")
endforeach()
file(CONFIGURE OUTPUT generated/page.h CONTENT "inline constexpr char kPage[] = R\"page(@page.html@)page\";\n" @ONLY)
target_include_directories(cleave_views_objects PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")

# GCC sees an uninitialised member in LibTorch's futures, which built-in functions instantiate.
target_compile_options(cleave_bindings_objects PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
target_compile_options(cleave_runtime_objects PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

# The vector kernels are compiled once for each instruction set, with the flags that ATen's vector headers expect.
function(cleave_instruction_set file capability)
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mprefer-vector-width=512)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    list(APPEND AVX512 -Wno-uninitialized -Wno-maybe-uninitialized)  # Its own intrinsics set these off.
  endif()
  set_source_files_properties(${file} PROPERTIES SKIP_PRECOMPILE_HEADERS ON
    COMPILE_DEFINITIONS "CPU_CAPABILITY=${capability};CPU_CAPABILITY_${capability}"
    COMPILE_OPTIONS "-O2;-fno-math-errno;-fno-strict-aliasing;-ffp-contract=off;${${capability}}")
endfunction()

cleave_instruction_set(kernels/isa/portable.cpp DEFAULT)
foreach(name IN ITEMS avx2 avx2_layers avx512 avx512_layers)
  string(REGEX MATCH "[0-9]+" number ${name})
  cleave_instruction_set(kernels/isa/${name}.cpp AVX${number})
  if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set_source_files_properties(kernels/isa/${name}.cpp PROPERTIES HEADER_FILE_ONLY ON)
  endif()
endforeach()

# A shared library of everything in the given folders.
function(cleave_shared_library name)
  add_library(${name} SHARED "${CMAKE_CURRENT_BINARY_DIR}/pch.cpp")
  list(TRANSFORM ARGN REPLACE "(.+)" "$<TARGET_OBJECTS:cleave_\\1_objects>")
  target_sources(${name} PRIVATE ${ARGN})
  target_include_directories(${name} INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
  target_link_libraries(${name} PUBLIC Cleave::torch PRIVATE ${CMAKE_DL_LIBS} cleave_sleef cleave_unicode)
  # Hidden visibility alone would still export the templates of LibTorch and the standard library.
  target_link_options(${name} PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
endfunction()

cleave_shared_library(cleave support graph cost partition plan planner views
  cuda ir alias export frontend kernels shard transform archive runtime api bindings)
cleave_shared_library(cleave_sim cuda sim)
set_target_properties(cleave_sim PROPERTIES EXPORT_NAME sim)
add_library(Cleave::cleave ALIAS cleave)
add_library(Cleave::sim ALIAS cleave_sim)

add_executable(cleave_command cli/main.cpp)
target_link_libraries(cleave_command PUBLIC cleave_cli_objects CLI11::CLI11)
target_compile_definitions(cleave_command PRIVATE CLEAVE_VERSION="${PROJECT_VERSION}")
cleave_use_torch(cleave_command)
set_target_properties(cleave_command PROPERTIES OUTPUT_NAME cleave)
add_dependencies(cleave_command cleave_sim)
