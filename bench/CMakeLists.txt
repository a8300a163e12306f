find_package(benchmark REQUIRED)

add_library(shardline_slow_link SHARED slow_link.cpp)
target_link_libraries(shardline_slow_link PRIVATE shardline shardline_internals)

add_executable(shardline_bench main.cpp update.cpp step.cpp overlap.cpp checkpoint.cpp hosts.cpp)
target_link_libraries(shardline_bench PRIVATE shardline shardline_internals shardline_slow_link benchmark::benchmark)
# The plain loop must be vectorised, or it would be no measure of the memory.
target_compile_options(shardline_bench PRIVATE -O2 -fopenmp-simd)
set_target_properties(shardline_bench PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
