// Reads a process's rank from the variables of whichever launcher started it.
#pragma once

#include <functional>
#include <optional>
#include <string>

namespace shardline {

/// Looks up a variable. An empty one counts as unset.
using Environment = std::function<std::optional<std::string>(const std::string&)>;

struct Launch {
  std::string launcher = "none";
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank;  ///< Where unset, the rendezvous counts the ranks on each host.
  std::string address = "127.0.0.1";
  int port = 0;
  bool store_is_hosted = false;  ///< torchrun's agent already listens on the port.
  std::string sources;           ///< Where the values came from.
};

/// The innermost launcher wins. Throws std::invalid_argument, quoting the variables, if they
/// contradict each other or leave the address unknown.
Launch read_launch(const Environment& environment);

/// Lines on settings of the launcher that would harm a long job, or nothing.
std::string launch_advice(const Environment& environment);

/// "n01" for "n[01-03,07],m4".
std::string first_host(const std::string& node_list);

}  // namespace shardline
