// Reading JSON from files that may be damaged or hostile.
#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <functional>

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

/// Throws Malformed if the text is past the limits of size or nesting.
void require_json_limits(std::string_view source);
/// Throws Malformed. It checks those limits before it parses.
json parse_json(std::string_view source);

/// The content of a file that is within the limit of size. Throws FileError.
std::string read_json_text(const std::filesystem::path& path);
/// Runs `read`, and reports malformed JSON as a FileError about `path`.
void as_json_file(const std::filesystem::path& path, const std::function<void()>& read);

/// Text from a file, cut to a length that suits a message.
std::string shortened(std::string_view raw, std::size_t most = 200);
/// With a replacement character for each byte that is not UTF-8, as in some files' names.
std::string valid_utf8(const std::string& raw);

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
    throw Malformed(shortened(error.what()));
  }
}

}  // namespace shardline
