// Formatting for messages and tables. Only fmt's small base header is parsed by its users.
#pragma once

#include <fmt/base.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace shardline {

std::string format_packed(fmt::string_view format, fmt::format_args arguments);

template <class... Arguments>
std::string text(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  return format_packed(format.get(), fmt::make_format_args(arguments...));
}

std::string joined(const std::vector<std::string>& parts, std::string_view separator = ", ");

/// Splits at each separator, and trims white space from the parts.
std::vector<std::string> split_at(std::string_view whole, char separator);

/// "rank 1", or "rank 1, rank 4 and 9 more".
std::string ranks_text(const std::vector<int>& ranks);

/// "[2, 3]".
std::string shape_text(std::span<const std::int64_t> shape);

/// "16.6 GB", in powers of 1000.
std::string bytes_text(double bytes);

/// Replaces control characters, so that text from a file cannot steer a terminal.
std::string printable(std::string_view raw);

/// Rows with their columns lined up.
std::string table_text(const std::vector<std::vector<std::string>>& rows);

/// 16 hexadecimal digits that no other call returns.
std::string random_token();
bool is_token(std::string_view candidate);

}  // namespace shardline
