#include "engine/checkpoint/json.h"

#include <numeric>

#include "engine/util/files.h"
#include "engine/util/text.h"

namespace shardline {

void require_json_limits(std::string_view source) {
  if (std::ssize(source) > kLargestJson) {
    throw Malformed(text("it is over the limit of {} MiB", kLargestJson >> 20));
  }
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < source.size(); ++i) {
    const char c = source[i];
    if (quoted && c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (!quoted && (c == ']' || c == '}')) --depth;
    if (!quoted && (c == '[' || c == '{') && ++depth > kDeepestJson) {
      throw Malformed(text("it is nested deeper than the limit of {}", kDeepestJson));
    }
  }
}

json parse_json(std::string_view source) {
  require_json_limits(source);
  return strictly([&] { return json::parse(source); });
}

std::string read_json_text(const std::filesystem::path& path) {
  const File file = File::open(path);
  if (file.size() > kLargestJson)
    throw FileError(path, text("is over the limit of {} MiB.", kLargestJson >> 20));
  return file.read(0, file.size());
}

void as_json_file(const std::filesystem::path& path, const std::function<void()>& read) {
  try {
    strictly(read);
  } catch (const Malformed& error) {
    throw FileError(path, text("is not valid JSON in UTF-8, or not of the expected form: {}.", error.what()));
  }
}

std::string shortened(std::string_view raw, std::size_t most) {
  return valid_utf8(std::string(raw.substr(0, most))) + (raw.size() > most ? "..." : "");
}

std::string valid_utf8(const std::string& raw) {
  return json::parse(json(raw).dump(-1, ' ', false, json::error_handler_t::replace));
}

std::int64_t integer_in(const json& value, std::int64_t low, std::int64_t high) {
  const bool whole =
      value.is_number_integer() && (!value.is_number_unsigned() || value.get<std::uint64_t>() <= INT64_MAX);
  if (!whole || value.get<std::int64_t>() < low || value.get<std::int64_t>() > high) {
    throw Malformed(text("{} stands where a whole number from {} to {} belongs",
                         value.is_number() ? value.dump() : std::string("a ") + value.type_name(), low,
                         high));
  }
  return value.get<std::int64_t>();
}

const json& array_of(const json& value) {
  if (!value.is_array()) throw Malformed(text("a {} stands where an array belongs", value.type_name()));
  return value;
}

const json& object_of(const json& value) {
  if (!value.is_object()) throw Malformed(text("a {} stands where an object belongs", value.type_name()));
  return value;
}

std::vector<std::int64_t> shape_from(const json& value) {
  if (array_of(value).size() > kMostDimensions) {
    throw Malformed(text("a shape has over {} dimensions", kMostDimensions));
  }
  std::vector<std::int64_t> shape;
  std::int64_t room = kMostElements;
  for (const json& size : value) {
    room /= std::max<std::int64_t>(1, shape.emplace_back(integer_in(size, 0, room)));
  }
  return shape;
}

std::int64_t element_count(const std::vector<std::int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

}  // namespace shardline
