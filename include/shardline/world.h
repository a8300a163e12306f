#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace shardline {

struct Job;

struct WorldOptions {
  /// "cpu", or GPUs by index or UUID in the order of local ranks, such as "1,2,3". Empty reads
  /// SHARDLINE_DEVICES, then takes the visible GPUs, then the CPU.
  std::string devices{};
  /// Lets several ranks use one physical GPU. SHARDLINE_SHARE_DEVICES=1 does the same.
  bool share_devices = false;
  /// Seconds to wait for all ranks to arrive. Zero reads SHARDLINE_TIMEOUT, then takes 300.
  double timeout = 0;
};

struct RunOnceOptions {
  bool per_node = false;  ///< Runs it on the first rank of each host.
  double timeout = 3600;  ///< Seconds.
};

/// This process's place in the job. Cheap to copy.
class World {
 public:
  /// Joins the other ranks, under any launcher or alone, and makes the rank's device current.
  /// A process has one world: later calls return it again.
  static World from_environment(const WorldOptions& options = {});

  /// This process's number in the job, the number of ranks, its number on its host, and its device.
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] c10::Device device() const;

  /// Returns once every rank has called it. `timeout` is in seconds. By default it is that of the engine
  /// that ran last, or the world's before there is one.
  void barrier(std::optional<double> timeout = std::nullopt) const;

  /// Collective. Whether `flag` is set on any rank, so that all can stop or save at the same step.
  [[nodiscard]] bool any(bool flag, std::optional<double> timeout = std::nullopt) const;

  /// Runs `work` on the first rank of the job, or of each node, while the others wait. If it
  /// throws, they throw RankError.
  void run_once(const std::function<void()>& work, const RunOnceOptions& options = {}) const;

  /// Stops every rank with `cause`, for an error that the program catches and cannot go on from.
  void fail(const std::string& cause) const;

  /// Internal.
  explicit World(std::shared_ptr<Job> job) : job_(std::move(job)) {}
  /// Internal.
  [[nodiscard]] const std::shared_ptr<Job>& job() const { return job_; }

 private:
  std::shared_ptr<Job> job_;
};

/// Forks `ranks` local processes that each run `main`, and returns the first exit status that is
/// not zero. An exception from `main` is printed, and stops the other ranks. Under a launcher, or
/// for one rank, it runs `main` in this process. Call it before anything uses threads or CUDA.
int launch(int ranks, const std::function<int()>& main);

}  // namespace shardline
