# Stand-in cards: a library that takes the place of the CUDA runtime, the driver and NCCL, another that
# replaces ATen's CUDA kernels, and the command that preloads them. None links shardline, and none is installed.

# Every entry point gets a weak definition that fails by name. Those in our files take their place.
find_library(driver_stub cuda HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} PATH_SUFFIXES stubs NO_CACHE)
cmake_path(GET SHARDLINE_CUDART PARENT_PATH beside_runtime)
file(GLOB cupti "${beside_runtime}/libcupti.so.*" "${beside_runtime}/../../cuda_cupti/lib/libcupti.so.*")
set(unknown "namespace cards { int unknown_call(const char* call, int code); }\n")
function(refuse code)
  foreach(name IN LISTS ARGN)
    string(APPEND unknown "extern \"C\" __attribute__((weak)) int ${name}() { return cards::unknown_call(\"${name}\", ${code}); }\n")
  endforeach()
  set(unknown "${unknown}" PARENT_SCOPE)
endfunction()
# Each library, and its code for what it does not support.
set(libraries "${SHARDLINE_CUDART}" "${driver_stub}" "${SHARDLINE_NCCL}" "${SHARDLINE_CUBLAS}" "${cupti}")
set(codes 801 801 5 15 27)
foreach(library code IN ZIP_LISTS libraries codes)
  execute_process(COMMAND ${CMAKE_NM} -D --defined-only "${library}" OUTPUT_VARIABLE symbols ERROR_QUIET)
  string(REGEX MATCHALL " T (cu|__cuda|nccl)[A-Za-z0-9_]+" symbols "${symbols}")
  list(TRANSFORM symbols REPLACE " T " "")
  list(REMOVE_DUPLICATES symbols)
  refuse(${code} ${symbols})
endforeach()
# torch requires these to exist.
refuse(3 nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlSystemGetCudaDriverVersion_v2)
file(CONFIGURE OUTPUT unknown_calls.cpp CONTENT "${unknown}")
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/unknown_calls.cpp PROPERTIES COMPILE_OPTIONS -O0)

# torch's folder has the headers of fmt.
add_library(cards_common OBJECT machine.cpp ${PROJECT_SOURCE_DIR}/engine/util/text.cpp)
target_include_directories(cards_common PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(cards_common SYSTEM PUBLIC "${SHARDLINE_TORCH_DIR}/include"
  $<TARGET_PROPERTY:shardline::cuda_libraries,INTERFACE_INCLUDE_DIRECTORIES>)

add_library(cards_driver SHARED devices.cpp kernels.cpp mapping.cpp memory.cpp mesh.cpp nccl.cpp streams.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/unknown_calls.cpp)
target_link_libraries(cards_driver PRIVATE cards_common shardline_kernels ${CMAKE_DL_LIBS})
target_link_options(cards_driver PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_compile_definitions(cards_driver PRIVATE OPERATORS="libcards_operators.so")
set_source_files_properties(kernels.cpp nccl.cpp PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
# No file has this name but the link that with-cards makes, so nothing loads it by accident.
set_target_properties(cards_driver PROPERTIES NO_SONAME ON LINK_FLAGS -Wl,-soname,libcuda.so.1)

add_library(cards_operators MODULE attention.cpp operators.cpp)
target_include_directories(cards_operators PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(cards_operators PRIVATE shardline::torch shardline::cuda_libraries)

add_executable(with-cards with_cards.cpp ${PROJECT_SOURCE_DIR}/engine/cli/flags.cpp)
target_link_libraries(with-cards PRIVATE cards_common)
target_compile_definitions(with-cards PRIVATE DRIVER="tests/cards/libcards_driver.so")
set_target_properties(with-cards PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(with-cards cards_driver cards_operators)
