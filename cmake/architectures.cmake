# Sets CMAKE_CUDA_ARCHITECTURES to those of this machine's cards, since each one adds to the build's time.
#
# A machine without a card, such as a login node, builds for each generation from Turing to Blackwell that its
# nvcc knows. They get real code, since a driver refuses PTX from a toolkit newer than itself. Only later GPUs
# compile the PTX of the last.

cmake_policy(VERSION 3.24)
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                OUTPUT_VARIABLE cards ERROR_QUIET)
string(REGEX MATCHALL "sm_[0-9]+" known "${known}")
list(TRANSFORM known REPLACE "sm_" "")
string(REGEX MATCHALL "[0-9]+\\.[0-9]" wanted "${cards}")
list(TRANSFORM wanted REPLACE "\\." "")
foreach(architecture IN LISTS wanted)
  if(NOT architecture IN_LIST known)
    set(wanted "")
  endif()
endforeach()
if(NOT wanted)
  set(wanted 75 80 90 100 120)
endif()
list(REMOVE_DUPLICATES wanted)
list(SORT wanted COMPARE NATURAL)
foreach(architecture IN LISTS wanted)
  if(architecture IN_LIST known)
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
    set(newest ${architecture})
  endif()
endforeach()
list(APPEND CMAKE_CUDA_ARCHITECTURES ${newest}-virtual)
message(STATUS "shardline: building for the CUDA architectures ${CMAKE_CUDA_ARCHITECTURES}. Set CUDAARCHS for others.")
