# Defines the target shardline::torch from the LibTorch in SHARDLINE_TORCH_DIR.
#
# Torch's own package file is not used: with a CUDA build of torch it demands a CUDA toolkit, which
# a CPU-only build of ours does not need.

if(NOT SHARDLINE_TORCH_DIR)
  find_path(SHARDLINE_TORCH_DIR lib/libtorch_cpu.so NO_DEFAULT_PATH
    HINTS ${Torch_ROOT} ENV LIBTORCH ${Torch_DIR}/../../.. ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
    PATH_SUFFIXES . ../.. DOC "The folder with LibTorch's include/ and lib/")
endif()
if(NOT SHARDLINE_TORCH_DIR)
  find_package(Python COMPONENTS Interpreter QUIET)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(SHARDLINE_TORCH_DIR "${torch_package}" CACHE PATH "" FORCE)
endif()

set(torch_version_file "${SHARDLINE_TORCH_DIR}/include/torch/headeronly/version.h")
if(NOT EXISTS "${torch_version_file}")
  message(FATAL_ERROR "Found no LibTorch 2.11 or later (looked in '${SHARDLINE_TORCH_DIR}'). "
    "Run `pip install torch`, pass -DSHARDLINE_TORCH_DIR=/path/to/libtorch, or use `make`.")
endif()
file(READ "${torch_version_file}" torch_version_text)
string(REGEX MATCH "\"([0-9]+\\.[0-9]+\\.[0-9]+)" torch_version_text "${torch_version_text}")
set(SHARDLINE_TORCH_VERSION "${CMAKE_MATCH_1}")
if(SHARDLINE_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "shardline needs torch 2.11 or later, and found ${SHARDLINE_TORCH_VERSION}.")
endif()

if(NOT TARGET shardline::torch)
  set(torch_lib "${SHARDLINE_TORCH_DIR}/lib")
  add_library(shardline::torch INTERFACE IMPORTED)
  target_include_directories(shardline::torch INTERFACE
    "${SHARDLINE_TORCH_DIR}/include" "${SHARDLINE_TORCH_DIR}/include/torch/csrc/api/include")
  target_compile_definitions(shardline::torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
  # Nothing calls into libtorch.so, but loading it is what registers the CUDA kernels. The standard
  # library comes before it, since torch 2.11 exports a std::filesystem::remove_all that crashes.
  target_link_libraries(shardline::torch INTERFACE
    "-Wl,--push-state,--no-as-needed,-lstdc++,${torch_lib}/libtorch.so,--pop-state"
    "${torch_lib}/libtorch_cpu.so" "${torch_lib}/libc10.so")
endif()
