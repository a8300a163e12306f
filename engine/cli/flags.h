// A small command-line parser. CLI11 would do, but its headers do not reach a pip build.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace shardline {

class Flags {
 public:
  Flags(std::string command, std::string purpose)
      : command_(std::move(command)), purpose_(std::move(purpose)) {}

  // The variable's present value is the default. A name without dashes is a required positional.
  Flags& add(std::string name, std::string& value, std::string help);
  Flags& add(const std::string& name, std::int64_t& value, std::int64_t low, std::int64_t high,
             std::string help);
  Flags& add(const std::string& name, double& positive, std::string help);
  Flags& add(std::string name, bool& present, std::string help);

  /// Returns false after printing the help. Throws std::invalid_argument, in one line.
  [[nodiscard]] bool parse(const std::vector<std::string>& arguments) const;

 private:
  struct Flag {
    std::string name;
    std::string help;
    bool takes_value;
    std::function<void(const std::string&)> set;
  };

  [[nodiscard]] std::string help() const;

  std::string command_;
  std::string purpose_;
  std::vector<Flag> flags_;
};

/// "7.5B", "7.5e9" or "7,500,000,000". Throws std::invalid_argument, naming `flag`.
std::int64_t parse_count(const std::string& flag, const std::string& typed);
/// "8192" or "8k", which is the same.
std::int64_t parse_tokens(const std::string& flag, const std::string& typed);
/// "80GB", "80 GiB" or a plain number of bytes.
std::int64_t parse_bytes(const std::string& flag, const std::string& typed);
/// "0.5%" or "0.005", or a count such as "20M" out of `total`, if that is not zero.
double parse_share(const std::string& flag, const std::string& typed, std::int64_t total);

}  // namespace shardline
