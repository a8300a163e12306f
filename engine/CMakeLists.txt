find_package(Python COMPONENTS Interpreter QUIET)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('nlohmann_json').submodule_search_locations[0])"
  OUTPUT_VARIABLE json_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(SHARDLINE_JSON_INCLUDE nlohmann/json.hpp HINTS "${json_package}/include")
if(NOT SHARDLINE_JSON_INCLUDE)
  message(FATAL_ERROR "shardline needs nlohmann/json: `pip install nlohmann-json`, or install nlohmann-json3-dev.")
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
if(SHARDLINE_WITH_CUDA)
  list(FILTER sources EXCLUDE REGEX "(cli/main|backend/cuda_missing)\\.cpp$")
else()
  list(FILTER sources EXCLUDE REGEX "(cli/main|comm/nccl_[a-z]+|backend/cuda_(backend|mappers|waiter))\\.cpp$")
endif()
add_library(shardline SHARED ${sources})
add_library(shardline::shardline ALIAS shardline)
target_compile_features(shardline PUBLIC cxx_std_20)
target_include_directories(shardline PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Searched last, so that a torch that does ship Gloo's headers uses its own.
target_compile_options(shardline PRIVATE -idirafter ${CMAKE_CURRENT_SOURCE_DIR}/comm/gloo_declarations)
target_compile_definitions(shardline PRIVATE
  SHARDLINE_VERSION="${PROJECT_VERSION}" SHARDLINE_TORCH_VERSION="${SHARDLINE_TORCH_VERSION}")

# What code inside the project needs in order to include the engine's own headers.
add_library(shardline_internals INTERFACE)
target_include_directories(shardline_internals INTERFACE ${PROJECT_SOURCE_DIR})
target_include_directories(shardline_internals SYSTEM INTERFACE ${SHARDLINE_JSON_INCLUDE})

# at::parallel_for is inline, and runs on one thread unless its caller is compiled with OpenMP. We
# link no OpenMP runtime: torch has loaded its own.
target_compile_options(shardline PRIVATE -fopenmp)
target_link_libraries(shardline PUBLIC shardline::torch
  PRIVATE $<BUILD_INTERFACE:shardline_kernels> $<BUILD_INTERFACE:shardline_internals>)
if(SHARDLINE_WITH_CUDA)
  target_link_libraries(shardline PRIVATE
    $<BUILD_INTERFACE:shardline_cuda_kernels> $<BUILD_INTERFACE:shardline::cuda_libraries>)
endif()

target_precompile_headers(shardline PRIVATE
  <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <torch/csrc/autograd/function.h>
  <torch/csrc/distributed/c10d/Store.hpp> <nlohmann/json.hpp> <filesystem> <condition_variable> <thread>)

# Most of a file's time goes into LibTorch's templates, so a few folders are compiled as one file.
set_target_properties(shardline PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME folder)
  set(groups "util plan host profile cli" "internals device dispatch comm backend" "world model api"
             "shard weights backward guard optim engine")
  list(FILTER groups INCLUDE REGEX "(^| )${folder}( |$)")
  string(REGEX MATCH "[a-z]+" group "${groups} ${folder}")
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()
# It holds fmt's implementation, whose header must come before any use of a formatter.
set_source_files_properties(util/text.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(shardline_command cli/main.cpp)
target_link_libraries(shardline_command PRIVATE shardline shardline_internals)
set_target_properties(shardline_command PROPERTIES OUTPUT_NAME shardline
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
