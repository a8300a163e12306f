add_executable(train_gpt gpt/train_gpt.cpp)
# For the flag parser and the formatter. Training itself uses the public interface alone.
target_link_libraries(train_gpt PRIVATE shardline::shardline shardline_internals)
target_compile_definitions(train_gpt PRIVATE TORCH_HEADERS="${SHARDLINE_TORCH_DIR}/include/torch")
