# Turns the CUDA back end on where nvcc and a CUDA build of torch agree, and otherwise says why not.
# Sets SHARDLINE_WITH_CUDA, and defines shardline::cuda_libraries.

set(SHARDLINE_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")

function(shardline_cuda_obstacle result)
  set(${result} "" PARENT_SCOPE)
  set(c10_cuda "${SHARDLINE_TORCH_DIR}/lib/libc10_cuda.so")
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT SHARDLINE_CUDA)
    set(${result} "SHARDLINE_CUDA is OFF" PARENT_SCOPE)
  elseif(NOT CMAKE_CUDA_COMPILER)
    set(${result} "nvcc was not found" PARENT_SCOPE)
  elseif(NOT EXISTS "${c10_cuda}")
    set(${result} "this torch is a CPU build" PARENT_SCOPE)
  else()
    file(STRINGS "${c10_cuda}" needed REGEX "^libcudart.*\\.so\\.[0-9]+" LIMIT_COUNT 1)
    string(REGEX MATCH "[0-9]+$" major "${needed}")
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE banner)
    string(REGEX MATCH "release ([0-9]+)" banner "${banner}")
    if(NOT CMAKE_MATCH_1 STREQUAL major)
      set(${result} "torch is built for CUDA ${major} but nvcc is CUDA ${CMAKE_MATCH_1}" PARENT_SCOPE)
    endif()
    set(cuda_major ${major} PARENT_SCOPE)
  endif()
endfunction()

shardline_cuda_obstacle(obstacle)
if(obstacle)
  if(SHARDLINE_CUDA STREQUAL "ON")
    message(FATAL_ERROR "shardline: cannot build the CUDA back end: ${obstacle}.")
  endif()
  # pip shows a build's output only if the build fails, and this one would refuse the GPU at its first run.
  if(SKBUILD AND SHARDLINE_CUDA AND EXISTS "${SHARDLINE_TORCH_DIR}/lib/libc10_cuda.so")
    execute_process(COMMAND nvidia-smi --list-gpus OUTPUT_VARIABLE gpus ERROR_QUIET)
    if(gpus MATCHES "GPU 0")
      message(FATAL_ERROR "shardline: this machine has a GPU, but the CUDA back end cannot be built: "
        "${obstacle}. Install the toolkit of torch's CUDA version (torch.version.cuda), and put its nvcc on "
        "PATH or set CUDA_HOME. To build for the CPU alone, add to pip's command: "
        "-C cmake.define.SHARDLINE_CUDA=OFF")
    endif()
  endif()
  message(STATUS "shardline: building for the CPU only, because ${obstacle}.")
  set(SHARDLINE_WITH_CUDA OFF)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)

# A process holds one copy of each library, and torch's may be newer than the toolkit's. So we link
# the ones that came with torch.
set(nvidia "${SHARDLINE_TORCH_DIR}/../nvidia")
set(beside_torch "${SHARDLINE_TORCH_DIR}" "${nvidia}/cu${cuda_major}" "${nvidia}/cuda_runtime"
                 "${nvidia}/cublas" "${nvidia}/nccl")
get_filename_component(toolkit "${CMAKE_CUDA_COMPILER}/../.." ABSOLUTE)
set(search HINTS ${beside_torch} "${toolkit}" PATH_SUFFIXES lib lib64 include REQUIRED)
find_library(SHARDLINE_CUDART NAMES libcudart.so.${cuda_major} NAMES_PER_DIR ${search})
find_library(SHARDLINE_CUBLAS NAMES libcublas.so.${cuda_major} NAMES_PER_DIR ${search})
find_library(SHARDLINE_NCCL NAMES libnccl.so.2 NAMES_PER_DIR ${search})
find_path(SHARDLINE_NCCL_INCLUDE nccl.h ${search})

add_library(shardline::cuda_libraries INTERFACE IMPORTED)
target_include_directories(shardline::cuda_libraries INTERFACE
  "${SHARDLINE_NCCL_INCLUDE}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(shardline::cuda_libraries INTERFACE
  "${SHARDLINE_CUDART}" "${SHARDLINE_CUBLAS}" "${SHARDLINE_NCCL}"
  "${SHARDLINE_TORCH_DIR}/lib/libc10_cuda.so" "${SHARDLINE_TORCH_DIR}/lib/libtorch_cuda.so" ${CMAKE_DL_LIBS})
set(SHARDLINE_WITH_CUDA ON)
message(STATUS "shardline: building the CUDA back end with nvcc ${CMAKE_CUDA_COMPILER_VERSION}.")
