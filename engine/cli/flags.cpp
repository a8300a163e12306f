#include "engine/cli/flags.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iostream>
#include <map>
#include <optional>
#include <stdexcept>

#include "engine/util/text.h"

namespace shardline {
namespace {

using Units = std::map<std::string, double>;

const Units kCountUnits{{"k", 1e3}, {"m", 1e6}, {"b", 1e9}, {"g", 1e9}, {"t", 1e12}};

/// Removes separators of thousands. "7,5" might be a decimal comma, so it is refused, not guessed.
std::optional<std::string> without_grouping(const std::string& number) {
  std::string plain;
  for (std::size_t i = 0; i < number.size(); ++i) {
    if (number[i] != ',' && number[i] != '_') {
      plain += number[i];
      continue;
    }
    const std::size_t group_end = std::min(number.find_first_not_of("0123456789", i + 1), number.size());
    if (plain.empty() || plain == "0" || plain.find('.') != std::string::npos || group_end != i + 4)
      return std::nullopt;
  }
  return plain;
}

std::optional<double> quantity(const std::string& typed, const Units& units) {
  const auto plain = without_grouping(split_at(typed, '\0').front());
  if (!plain) return std::nullopt;
  double value = 0;
  const auto [stop, error] = std::from_chars(plain->data(), plain->data() + plain->size(), value);
  std::string unit = split_at(stop, '\0').front();
  std::ranges::transform(unit, unit.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  if (error != std::errc() || !std::isfinite(value) || (!unit.empty() && !units.contains(unit))) {
    return std::nullopt;
  }
  return unit.empty() ? value : value * units.at(unit);
}

std::int64_t whole_quantity(const std::string& flag, const std::string& typed, const Units& units,
                            std::string_view examples) {
  const auto value = quantity(typed, units);
  const bool has_unit = !quantity(typed, {});
  if (!value || *value < 1 || *value > 1e18 || (!has_unit && *value != std::floor(*value))) {
    throw std::invalid_argument(
        text("{} needs a value such as {}, not '{}'", flag, examples, printable(typed)));
  }
  return std::llround(*value);
}

}  // namespace

std::int64_t parse_count(const std::string& flag, const std::string& typed) {
  return whole_quantity(flag, typed, kCountUnits, "7.5B, 7.5e9 or 7,500,000,000");
}

std::int64_t parse_tokens(const std::string& flag, const std::string& typed) {
  return whole_quantity(flag, typed, {{"k", 1 << 10}, {"m", 1 << 20}}, "8192 or 8k");
}

std::int64_t parse_bytes(const std::string& flag, const std::string& typed) {
  Units units{{"b", 1}};
  int power = 0;
  for (const std::string prefix : {"k", "m", "g", "t"}) {
    units[prefix] = units[prefix + "b"] = std::pow(1000, ++power);
    units[prefix + "ib"] = std::pow(1024, power);
  }
  return whole_quantity(flag, typed, units, "80GB or 512MiB");
}

double parse_share(const std::string& flag, const std::string& typed, std::int64_t total) {
  const auto share = quantity(typed, {{"%", 0.01}});
  if (share && *share > 0 && *share <= 1) return *share;
  // A small number such as 5 is more likely a percentage than a count, so it is not guessed.
  const auto count = quantity(typed, kCountUnits);
  if (count && *count > 100 && *count <= static_cast<double>(total))
    return *count / static_cast<double>(total);
  throw std::invalid_argument(
      text("{} needs a share such as 0.5% or 0.005, or with --params a count within it such as 20M, not '{}'",
           flag, printable(typed)));
}

Flags& Flags::add(std::string name, std::string& value, std::string help) {
  if (!value.empty()) help += text(" (default {})", value);
  flags_.push_back(
      {std::move(name), std::move(help), true, [&value](const std::string& typed) { value = typed; }});
  return *this;
}

Flags& Flags::add(const std::string& name, std::int64_t& value, std::int64_t low, std::int64_t high,
                  std::string help) {
  if (value >= low) help += text(" (default {})", value);
  flags_.push_back({name, std::move(help), true, [&value, name, low, high](const std::string& typed) {
                      const auto number = quantity(typed, {});
                      if (!number || *number != std::floor(*number) || *number < static_cast<double>(low) ||
                          *number > static_cast<double>(high)) {
                        throw std::invalid_argument(text("{} needs a whole number from {} to {}, not '{}'",
                                                         name, low, high, printable(typed)));
                      }
                      value = static_cast<std::int64_t>(*number);
                    }});
  return *this;
}

Flags& Flags::add(const std::string& name, double& positive, std::string help) {
  if (positive > 0) help += text(" (default {})", positive);
  flags_.push_back({name, std::move(help), true, [&positive, name](const std::string& typed) {
                      // A comma here is more likely a decimal point than a separator of thousands.
                      positive = typed.find(',') == std::string::npos ? quantity(typed, {}).value_or(0) : 0;
                      if (positive <= 0) {
                        throw std::invalid_argument(
                            text("{} needs a positive number such as 0.5, not '{}'", name, printable(typed)));
                      }
                    }});
  return *this;
}

Flags& Flags::add(std::string name, bool& present, std::string help) {
  flags_.push_back({std::move(name), std::move(help), false,
                    [&present](const std::string& /*typed*/) { present = true; }});
  return *this;
}

std::string Flags::help() const {
  std::string usage = "usage: " + command_;
  std::vector<std::vector<std::string>> rows;
  for (const Flag& flag : flags_) {
    if (!flag.name.starts_with("--")) usage += " " + flag.name;
    rows.push_back({"  " + flag.name, flag.help});
  }
  return text("{} [options]\n\n{}\n\n{}", usage, purpose_, table_text(rows));
}

bool Flags::parse(const std::vector<std::string>& arguments) const {
  const auto refuse = [&](const std::string& problem) {
    return std::invalid_argument(text("{}; see {} --help", printable(problem), command_));
  };
  const auto is_positional = [](const Flag& flag) { return !flag.name.starts_with("--"); };
  auto positional = std::ranges::find_if(flags_, is_positional);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string& argument = arguments[i];
    if (argument == "--help" || argument == "-h") {
      std::cout << help();
      return false;
    }
    if (!argument.starts_with('-')) {
      if (positional == flags_.end()) throw refuse(text("'{}' belongs to no option", argument));
      positional->set(argument);
      positional = std::find_if(positional + 1, flags_.end(), is_positional);
      continue;
    }
    const std::size_t equals = argument.find('=');
    const auto flag = std::ranges::find(flags_, argument.substr(0, equals), &Flag::name);
    if (flag == flags_.end()) throw refuse(text("there is no option {}", argument.substr(0, equals)));
    if (!flag->takes_value) {
      if (equals != std::string::npos) throw refuse(flag->name + " takes no value");
      flag->set("");
    } else if (equals != std::string::npos) {
      flag->set(argument.substr(equals + 1));
    } else if (i + 1 < arguments.size() && !arguments[i + 1].starts_with("--")) {
      flag->set(arguments[++i]);
    } else {
      throw refuse(flag->name + " needs a value");
    }
  }
  if (positional != flags_.end()) throw refuse(positional->name + " is missing");
  return true;
}

}  // namespace shardline
