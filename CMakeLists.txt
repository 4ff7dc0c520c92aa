cmake_minimum_required(VERSION 3.24)
file(STRINGS pyproject.toml VERSION_LINE REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" VERSION "${VERSION_LINE}")
set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The oldest macOS that MLX supports")
project(onnxruntime_ep_mlx VERSION ${VERSION} LANGUAGES C CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT (APPLE AND CMAKE_SYSTEM_PROCESSOR STREQUAL "arm64"))
  message(FATAL_ERROR "This provider builds on Linux, and on macOS with an arm64 Python; "
                      "this is ${CMAKE_SYSTEM_NAME} on ${CMAKE_SYSTEM_PROCESSOR}.")
endif()

option(WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)
set(HEADERS_DIR "${CMAKE_BINARY_DIR}/headers" CACHE PATH
    "ONNX Runtime's, CUDA's and fmt's headers; fetched if the folder does not exist")

set(PACKAGE onnxruntime_ep_mlx)
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(WARNINGS -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${WARNINGS_AS_ERRORS}>:-Werror>)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)

if(NOT EXISTS "${HEADERS_DIR}")
  execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_SOURCE_DIR}/cmake/fetch_headers.py"
                          "${HEADERS_DIR}.partial" COMMAND_ERROR_IS_FATAL ANY)
  file(RENAME "${HEADERS_DIR}.partial" "${HEADERS_DIR}")
endif()

file(GLOB_RECURSE KERNELS CONFIGURE_DEPENDS src/cuda/kernels/* src/metal/kernels/*)
if(APPLE)
  list(FILTER KERNELS INCLUDE REGEX "\\.metal$")
endif()
add_custom_command(
  OUTPUT kernel_files.c DEPENDS ${KERNELS} cmake/embed_files.py
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_SOURCE_DIR}/cmake/embed_files.py" kernel_files.c ${KERNELS})

# Each C file in these folders is one family, and defines one table of rows.
foreach(folder onnx cuda)
  file(GLOB families CONFIGURE_DEPENDS RELATIVE "${CMAKE_SOURCE_DIR}/src/${folder}/ops" src/${folder}/ops/*.c)
  list(TRANSFORM families REPLACE "(.*)\\.c" "FAMILY(\\1)\n")
  list(JOIN families "" families)
  file(CONFIGURE OUTPUT generated/${folder}/families.def CONTENT "${families}")
endforeach()

file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS RELATIVE "${CMAKE_SOURCE_DIR}" src/*.c)
if(APPLE)
  list(FILTER SOURCES EXCLUDE REGEX "^src/cuda/|_cuda\\.c$")
else()
  list(FILTER SOURCES EXCLUDE REGEX "_metal\\.c$")
endif()
add_library(onnxruntime_mlx_ep SHARED ${SOURCES} kernel_files.c)
target_include_directories(onnxruntime_mlx_ep PRIVATE src include "${CMAKE_BINARY_DIR}/generated")
target_include_directories(onnxruntime_mlx_ep SYSTEM PRIVATE "${HEADERS_DIR}")
target_compile_definitions(onnxruntime_mlx_ep PRIVATE _GNU_SOURCE PROJECT_VERSION="${PROJECT_VERSION}")
# Attributes are read both as their operation's struct and as plain words.
target_compile_options(onnxruntime_mlx_ep PRIVATE ${WARNINGS} -fno-strict-aliasing)
target_link_libraries(onnxruntime_mlx_ep PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
if(NOT APPLE)
  # Results and the MLX thread outlive the registration, so the library is never unloaded.
  target_link_options(onnxruntime_mlx_ep PRIVATE LINKER:-z,defs LINKER:-z,nodelete)
endif()
install(TARGETS onnxruntime_mlx_ep LIBRARY DESTINATION ${PACKAGE})
install(DIRECTORY include DESTINATION ${PACKAGE})

include(cmake/Bridges.cmake)
