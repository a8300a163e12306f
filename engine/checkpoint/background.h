// Saves that are written while training goes on.
//
// Each rank copies its tensors to host memory, and a thread writes them. That thread must not use
// the team, whose exchanges would interleave with the training loop's. So each rank leaves a receipt
// file, and rank 0's thread commits once it has seen all of them.
#pragma once

#include <future>

#include "engine/checkpoint/replacement.h"
#include "engine/checkpoint/snapshot.h"
#include "engine/host/team.h"

namespace shardline {

/// What one rank has to do for a save.
struct SaveWork {
  std::filesystem::path data_folder;
  std::vector<OutgoingTensor> tensors;
  std::shared_ptr<Snapshot> snapshot;  ///< Holds the tensors of a background save.
  // Only rank 0 has these two.
  std::unique_ptr<Replacement> replacement;
  Manifest manifest;

  void commit(const std::vector<Receipt>& receipts);
};

/// A failure is printed at once. If no wait() reports it, the process ends with status 1.
class BackgroundSave {
 public:
  /// Starts to write `work`, which has a snapshot. `timeout` is the engine's.
  BackgroundSave(Team team, double timeout, SaveWork work);
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;
  ~BackgroundSave() { join(); }

  /// Collective, until it has once returned or thrown CheckpointError. Later calls repeat that result.
  void wait(const std::string& call);
  /// Waits for a save whose result nobody has seen yet, as the next save or load must.
  void settle(const std::string& call);
  /// After settle(), for the next save. Null if it was handed on already.
  std::shared_ptr<Snapshot> hand_on_snapshot() { return std::move(snapshot_); }

  /// Local. Returns when this rank's thread has ended.
  void join() const;
  /// The same for every save of this process. Its exit does this too.
  static void join_all();

 private:
  void report(const Call& call, const std::shared_future<void>& stage) const;

  Team team_;
  double timeout_;
  std::filesystem::path data_folder_;
  std::shared_ptr<Snapshot> snapshot_;
  std::shared_future<void> written_;   ///< Holds an error if this rank was the first to fail.
  std::shared_future<void> finished_;  ///< On rank 0, holds an error unless the save was committed.
  std::shared_ptr<std::atomic<bool>> unreported_;
  bool settled_ = false;
  std::exception_ptr failure_;
};

}  // namespace shardline
