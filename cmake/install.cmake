include(CMakePackageConfigHelpers)

# The installed files find each other relatively, and LibTorch where the build found it. In a wheel, Python and the
# launcher supply the torch of the environment instead.
set(rpath "$ORIGIN/../lib")
if(NOT SKBUILD)
  list(APPEND rpath "${CLEAVE_TORCH_LIBRARY_DIR}")
endif()
set_target_properties(cleave cleave_sim cleave_command PROPERTIES INSTALL_RPATH "${rpath}")

install(TARGETS cleave cleave_sim EXPORT CleaveTargets LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(TARGETS cleave_command RUNTIME DESTINATION bin)
install(DIRECTORY include/cleave DESTINATION include)
install(DIRECTORY schemas DESTINATION share/cleave)

configure_file(cmake/CleaveConfig.cmake.in package/CleaveConfig.cmake @ONLY)
write_basic_package_version_file(package/CleaveConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT CleaveTargets NAMESPACE Cleave:: DESTINATION lib/cmake/Cleave)
install(FILES third_party/libtorch.cmake "${PROJECT_BINARY_DIR}/package/CleaveConfig.cmake"
  "${PROJECT_BINARY_DIR}/package/CleaveConfigVersion.cmake" DESTINATION lib/cmake/Cleave)
