// Reading JSON that nobody vouches for.
#pragma once

#include <nlohmann/json.hpp>

namespace shardline {

using nlohmann::json;

constexpr std::int64_t kLargestJson = 64 << 20;
constexpr int kDeepestJson = 64;
constexpr std::int64_t kMostElements = std::int64_t{1} << 48;
constexpr std::size_t kMostDimensions = 64;

/// Content that breaks its format. The reader that catches it adds the file's name.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Throws Malformed, without parsing if the text is past the limits of size or nesting.
json parse_json(std::string_view source);

/// These throw Malformed for a value of another type, or out of range.
std::int64_t integer_in(const json& value, std::int64_t low, std::int64_t high);
const json& array_of(const json& value);
const json& object_of(const json& value);
std::vector<std::int64_t> shape_from(const json& value);

/// Of a shape that has passed shape_from().
std::int64_t element_count(const std::vector<std::int64_t>& shape);

/// Runs `read`, turning the JSON library's errors into Malformed.
template <class Read>
auto strictly(const Read& read) {
  try {
    return read();
  } catch (const json::exception& error) {
    throw Malformed(std::string(error.what()).substr(0, 200));
  }
}

}  // namespace shardline
