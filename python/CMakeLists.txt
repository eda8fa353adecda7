# Lays the package out in the build folder as a wheel does, with links, so that ./dev exec python imports it.
set(package "${CMAKE_CURRENT_BINARY_DIR}/torch_cleave")
file(GLOB sources CONFIGURE_DEPENDS torch_cleave/*.py torch_cleave/py.typed)
file(WRITE "${package}/torch_version.txt" "${CLEAVE_TORCH_VERSION}")
foreach(target IN LISTS sources CMAKE_LIBRARY_OUTPUT_DIRECTORY CMAKE_RUNTIME_OUTPUT_DIRECTORY)
  cmake_path(GET target FILENAME name)
  file(CREATE_LINK "${target}" "${package}/${name}" SYMBOLIC)
endforeach()
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/_torch_cleave_native.py" "${package}/../_torch_cleave_native.py" SYMBOLIC)

if(SKBUILD)
  install(FILES ${sources} "${package}/torch_version.txt" DESTINATION .)
  install(FILES _torch_cleave_native.py DESTINATION "${SKBUILD_PLATLIB_DIR}")
endif()
