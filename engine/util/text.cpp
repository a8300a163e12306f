#define FMT_HEADER_ONLY
#include "engine/util/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <random>

namespace shardline {

std::string format_packed(fmt::string_view format, fmt::format_args arguments) {
  return fmt::vformat(format, arguments);
}

std::string joined(const std::vector<std::string>& parts, std::string_view separator) {
  std::string whole;
  for (std::size_t i = 0; i < parts.size(); ++i) whole.append(i > 0 ? separator : "") += parts[i];
  return whole;
}

std::vector<std::string> split_at(std::string_view whole, char separator) {
  constexpr std::string_view kSpace = " \t\r\n";
  std::vector<std::string> parts;
  for (std::size_t begin = 0; begin <= whole.size();) {
    const std::size_t end = std::min(whole.find(separator, begin), whole.size());
    std::string_view part = whole.substr(begin, end - begin);
    part.remove_prefix(std::min(part.find_first_not_of(kSpace), part.size()));
    parts.emplace_back(part.substr(0, part.find_last_not_of(kSpace) + 1));
    begin = end + 1;
  }
  return parts;
}

std::string ranks_text(const std::vector<int>& ranks) {
  constexpr std::size_t kShown = 8;
  std::vector<std::string> names;
  for (std::size_t i = 0; i < std::min(ranks.size(), kShown); ++i) {
    names.push_back(text("rank {}", ranks[i]));
  }
  return joined(names) + (ranks.size() > kShown ? text(" and {} more", ranks.size() - kShown) : "");
}

std::string shape_text(std::span<const std::int64_t> shape) {
  std::vector<std::string> sizes;
  for (const std::int64_t size : shape) sizes.push_back(std::to_string(size));
  return "[" + joined(sizes) + "]";
}

std::string bytes_text(double bytes) {
  constexpr std::array kUnits{"B", "kB", "MB", "GB", "TB", "PB"};
  std::size_t unit = 0;
  for (; bytes >= 1000 && unit + 1 < kUnits.size(); ++unit) bytes /= 1000;
  return text("{:.{}f} {}", bytes, unit == 0 ? 0 : 1, kUnits[unit]);
}

std::string printable(std::string_view raw) {
  std::string clean(raw);
  std::ranges::replace_if(clean, [](unsigned char c) { return c < 0x20 || c == 0x7f; }, '?');
  return clean;
}

std::string table_text(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    // A row's last cell is never padded, so it does not widen its column.
    for (std::size_t c = 0; c + 1 < row.size(); ++c) widths[c] = std::max(widths[c], row[c].size());
  }
  std::string table;
  for (const auto& row : rows) {
    for (std::size_t c = 0; c < row.size(); ++c) {
      table += printable(row[c]);
      if (c + 1 < row.size()) table.append(widths[c] + 2 - row[c].size(), ' ');
    }
    table += '\n';
  }
  return table;
}

bool is_token(std::string_view candidate) {
  return candidate.size() == 16 && candidate.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string random_token() {
  std::random_device random;
  return text("{:08x}{:08x}", random(), random());
}

}  // namespace shardline
