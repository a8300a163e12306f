add_library(shardline_kernels OBJECT cpu/kernels.cpp cpu/quantized.cpp cpu/small.cpp)
target_include_directories(shardline_kernels PUBLIC ${PROJECT_SOURCE_DIR})
# Without these, sqrt and comparisons count as side effects, and the loops stay scalar. Neither
# changes a result.
set_source_files_properties(cpu/kernels.cpp cpu/quantized.cpp cpu/small.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math;-fopenmp-simd")

if(SHARDLINE_WITH_CUDA)
  add_library(shardline_cuda_kernels OBJECT cuda/kernels.cu cuda/gemm.cpp)
  target_include_directories(shardline_cuda_kernels PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(shardline_cuda_kernels PRIVATE shardline::cuda_libraries)
  # CMake before 3.25.2 does not know that nvcc speaks C++20.
  set_target_properties(shardline_cuda_kernels PROPERTIES CUDA_STANDARD 17)
  target_compile_options(shardline_cuda_kernels PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -lineinfo>)
endif()
