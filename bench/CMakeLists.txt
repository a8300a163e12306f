find_package(benchmark REQUIRED)

add_executable(shardline_bench main.cpp update.cpp step.cpp overlap.cpp checkpoint.cpp hosts.cpp)
target_link_libraries(shardline_bench PRIVATE shardline shardline_internals benchmark::benchmark)
# The plain loop must be vectorised, or it would be no measure of the memory.
target_compile_options(shardline_bench PRIVATE -fopenmp-simd)
target_precompile_headers(shardline_bench PRIVATE <torch/torch.h>)
