#pragma once

#include <c10/core/Device.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "engine/comm/watchdog.h"

namespace shardline {

class Backend;
struct RunningBackward;

/// What the ranks know of each other.
struct Member {
  std::string host;
  std::string machine;  ///< Equal for ranks that share a kernel and a network namespace.
  int local_rank = 0;
  std::string device;
  std::string uuid;  ///< Empty on the CPU.
  std::string sources;

  static void fields(auto& self, auto& visit) {
    visit(self.host, self.machine, self.local_rank, self.device, self.uuid, self.sources);
  }
};

/// The inside of a World, and the one source of truth for the rank's device.
struct Job {
  int rank = 0;
  int size = 1;
  c10::Device device = c10::kCPU;
  std::vector<Member> members;
  bool one_machine = true;
  bool shares_devices = false;
  std::string address = "127.0.0.1";  ///< Where the other ranks can reach this one.
  std::shared_ptr<Backend> backend;
  c10::intrusive_ptr<c10d::Store> store;
  std::unique_ptr<Watchdog> watchdog;
  int groups_made = 0;
  int engines_made = 0;
  std::weak_ptr<RunningBackward> backward;

  /// Runs `work` on every rank. If it throws anywhere, it throws everywhere: the ranks on which it
  /// did not get the same kind of error, naming the rank. The job can go on afterwards.
  void together(std::string_view call, double timeout, const std::function<void()>& work) const;
};

/// An exception that can travel to another rank.
struct Failure {
  enum class Kind : std::uint8_t { none, placement, checkpoint, other };
  Kind kind = Kind::none;
  std::string message;

  /// Of the exception being handled.
  static Failure current();
  /// Throws on `rank` what `origin` failed with.
  [[noreturn]] void raise(int rank, int origin) const;

  static void fields(auto& self, auto& visit) { visit(self.kind, self.message); }
};

}  // namespace shardline
