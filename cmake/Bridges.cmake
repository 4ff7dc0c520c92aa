# The bridges to MLX: one library for each of its builds.

function(locate_in_wheel variable distribution path)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.metadata as m; print(m.distribution('${distribution}').locate_file('${path}'))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()

if(APPLE)
  locate_in_wheel(MLX mlx-metal mlx)
else()
  locate_in_wheel(MLX mlx-cpu mlx)
endif()

add_library(bridge_settings INTERFACE)
target_include_directories(bridge_settings INTERFACE src)
target_include_directories(bridge_settings SYSTEM INTERFACE "${MLX}/include" "${HEADERS_DIR}")
# Without NDEBUG, MLX's classes have other layouts than in its wheels.
target_compile_definitions(bridge_settings INTERFACE NDEBUG FMT_HEADER_ONLY)
target_compile_options(bridge_settings INTERFACE -O1 ${WARNINGS})

add_library(bridge OBJECT src/mlx/bridge.cpp src/mlx/distributed.cpp src/mlx/native_calls.cpp src/mlx/ops.cpp)
target_link_libraries(bridge PUBLIC bridge_settings)

if(APPLE)
  add_library(mlx_bridge_metal SHARED src/mlx/platform_host.cpp src/mlx/platform_metal.cpp)
  target_link_libraries(mlx_bridge_metal PRIVATE bridge "${MLX}/lib/libmlx.dylib")
  set_target_properties(mlx_bridge_metal PROPERTIES INSTALL_RPATH "@loader_path/../mlx/lib")
  install(TARGETS mlx_bridge_metal LIBRARY DESTINATION ${PACKAGE})
else()
  include(cmake/LinuxBridges.cmake)
endif()
