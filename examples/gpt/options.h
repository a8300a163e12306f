// Command-line options of the forms --name value and --name=value.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

/// Each function below takes the variable's present value as the default.
struct Option {
  std::string name;
  std::string help;
  std::function<void(const std::string&)> set;
  bool is_switch = false;
};

/// Reads 1000, 1e3, 1_000 and 1,000. Anything else, such as a decimal comma, gives NaN.
inline double to_number(std::string typed) {
  for (auto end = typed.size(); end > 4 && (typed[end - 4] == ',' || typed[end - 4] == '_'); end -= 4) {
    typed.erase(end - 4, 1);
  }
  std::istringstream stream(typed);
  double number = 0;
  std::string rest;
  return stream >> number && !(stream >> rest) ? number : NAN;
}

inline Option text_option(const std::string& name, std::string& value, const std::string& help) {
  return {name, value.empty() ? help : fmt::format("{} (default {})", help, value),
          [&value](const std::string& typed) { value = typed; }};
}

inline Option count_option(const std::string& name, std::int64_t& value, int most, const std::string& help) {
  return {name, fmt::format("{} (default {})", help, value), [&value, name, most](const std::string& typed) {
            const double number = to_number(typed);
            if (!(number >= 1 && number <= most && number == std::floor(number))) {
              throw std::invalid_argument(
                  fmt::format("{} needs a whole number from 1 to {}, not '{}'", name, most, typed));
            }
            value = static_cast<std::int64_t>(number);
          }};
}

inline Option positive_option(const std::string& name, double& value, const std::string& help) {
  return {name, fmt::format("{} (default {})", help, value), [&value, name](const std::string& typed) {
            value = to_number(typed);
            if (!(value > 0) || typed.find(',') != std::string::npos) {
              throw std::invalid_argument(
                  fmt::format("{} needs a positive number such as 0.5, not '{}'", name, typed));
            }
          }};
}

inline Option switch_option(const std::string& name, bool& value, const std::string& help) {
  return {name, help, [&value](const std::string& /*typed*/) { value = true; }, true};
}

/// Returns false if the arguments ask for help. Throws std::invalid_argument.
inline bool apply_options(const std::vector<Option>& options, const std::vector<std::string>& arguments) {
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    if (*word == "--help" || *word == "-h") return false;
    const std::string name = word->substr(0, word->find('='));
    const auto option = std::ranges::find(options, name, &Option::name);
    const bool has_value = name != *word;
    std::string problem;
    if (option == options.end()) {
      problem = name.starts_with('-') ? "there is no option " + name : "'" + *word + "' belongs to no option";
    } else if (option->is_switch && has_value) {
      problem = name + " takes no value";
    } else if (option->is_switch || has_value) {
      option->set(has_value ? word->substr(name.size() + 1) : "");
    } else if (word + 1 != arguments.end() && !word[1].starts_with("--")) {
      option->set(*++word);
    } else {
      problem = name + " needs a value";
    }
    if (!problem.empty()) throw std::invalid_argument(problem + "; see train_gpt --help");
  }
  return true;
}
