# This folder is a project of its own. Copy it, and build it against an installed shardline.
cmake_minimum_required(VERSION 3.24)
project(train_gpt CXX)
if(NOT TARGET shardline::shardline)
  find_package(shardline REQUIRED)
endif()

add_executable(train_gpt train_gpt.cpp)
target_link_libraries(train_gpt PRIVATE shardline::shardline)
# g++ takes a value in LibTorch's data loader for uninitialised at -O1.
target_compile_options(train_gpt PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# fmt comes with LibTorch's headers, which are also the default text to train on.
target_compile_definitions(train_gpt PRIVATE
  FMT_HEADER_ONLY TORCH_HEADERS="${SHARDLINE_TORCH_DIR}/include/torch")
