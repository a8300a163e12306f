#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace shardline {

/// An environment variable of this process. An empty one counts as unset.
inline std::optional<std::string> process_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace shardline
