find_package(benchmark REQUIRED)

add_executable(shardline_bench main.cpp update.cpp step.cpp overlap.cpp checkpoint.cpp)
target_link_libraries(shardline_bench PRIVATE shardline shardline_internals benchmark::benchmark)
target_precompile_headers(shardline_bench PRIVATE <torch/torch.h>)
