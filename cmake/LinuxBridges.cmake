# The bridges to MLX on Linux, and the private copy of its CPU build.
#
# mlx-cpu and mlx-cuda-13 install to the same path and overwrite each other, so the package cannot
# depend on the first. It carries a copy under another SONAME, which also lets Python's own MLX, of
# any version, share the process.

locate_in_wheel(OPENBLAS scipy-openblas32 scipy_openblas32)
get_filename_component(PYTHON_BIN "${Python_EXECUTABLE}" DIRECTORY)
find_program(PATCHELF patchelf HINTS "${PYTHON_BIN}" REQUIRED NO_CACHE)

# Further arguments go to patchelf.
function(private_copy variable source name)
  set(copy "${CMAKE_BINARY_DIR}/private/${name}")
  add_custom_command(
    OUTPUT "${copy}" DEPENDS "${source}"
    COMMAND "${CMAKE_COMMAND}" -E copy "${source}" "${copy}"
    COMMAND "${PATCHELF}" --set-soname ${name} ${ARGN} "${copy}")
  install(FILES "${copy}" DESTINATION ${PACKAGE}/cpu/mlx/lib)
  set(${variable} "${copy}" PARENT_SCOPE)
endfunction()

# MLX's ring writes to std::cerr when a peer is lost. Our copy gets a stream of the bridge's instead.
file(CONFIGURE OUTPUT renamed_symbols CONTENT "_ZSt4cerr ort_mlx_log\n")
private_copy(PRIVATE_MLX "${MLX}/lib/libmlx.so" libmlx_ortep.so --clear-symbol-version _ZSt4cerr
             --rename-dynamic-symbols "${CMAKE_BINARY_DIR}/renamed_symbols")
private_copy(PRIVATE_BLAS "${OPENBLAS}/lib/libscipy_openblas.so" libopenblas_ortep.so)
add_custom_target(private_libraries DEPENDS "${PRIVATE_MLX}" "${PRIVATE_BLAS}")
install(DIRECTORY "${MLX}/../mlx_cpu.libs" DESTINATION ${PACKAGE}/cpu)

target_link_options(bridge_settings INTERFACE LINKER:-z,nodelete LINKER:--disable-new-dtags)

add_library(mlx_bridge_cpu MODULE src/mlx/platform_host.cpp src/mlx/platform_cpu.cpp)
add_dependencies(mlx_bridge_cpu private_libraries)
target_link_libraries(mlx_bridge_cpu PRIVATE bridge "${PRIVATE_MLX}" "${PRIVATE_BLAS}")
target_link_options(mlx_bridge_cpu PRIVATE LINKER:-z,defs)
set_target_properties(mlx_bridge_cpu PROPERTIES INSTALL_RPATH "$ORIGIN/cpu/mlx/lib")

# Linked against the CPU build, which has the same name and headers; the CUDA symbols bind at load.
add_library(mlx_bridge_cuda MODULE src/mlx/platform_cuda.cpp)
target_link_libraries(mlx_bridge_cuda PRIVATE bridge "${MLX}/lib/libmlx.so")
set_target_properties(mlx_bridge_cuda PROPERTIES INSTALL_RPATH "$ORIGIN/../mlx/lib")

install(TARGETS mlx_bridge_cpu mlx_bridge_cuda LIBRARY DESTINATION ${PACKAGE})
