find_package(GTest REQUIRED)

# One program: each one more would compile LibTorch's headers and link them again.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp sim/*.cpp)
add_executable(shardline_tests ${sources})
target_link_libraries(shardline_tests PRIVATE shardline shardline_internals GTest::gtest_main ${CMAKE_DL_LIBS})
target_compile_definitions(shardline_tests PRIVATE TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_compile_options(shardline_tests PRIVATE -O0)
set_target_properties(shardline_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 7)
target_precompile_headers(shardline_tests PRIVATE <torch/torch.h> <gtest/gtest.h> <nlohmann/json.hpp>)
add_test(NAME shardline_tests COMMAND shardline_tests --gtest_brief=1)
