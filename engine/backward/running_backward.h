#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace shardline {

/// The engines that one backward has reached, in the order in which they finish.
///
/// Ranks that skip different layers would send the buckets of two engines in different orders, and
/// wait for each other. So only one engine, the leader, sends while the backward runs. The others
/// send after it, by their ids.
class RunningBackward : public std::enable_shared_from_this<RunningBackward> {
 public:
  class Member {
   public:
    virtual ~Member() = default;
    virtual void finish_pass(bool threw) = 0;
    [[nodiscard]] virtual bool is_uneven() const = 0;
  };
  static constexpr std::int64_t kLeader = -1;

  static std::shared_ptr<RunningBackward> start();
  /// The process's backward that has not finished, if any.
  static std::shared_ptr<RunningBackward> current();
  /// Finishes a plain backward that threw, if autograd has not let go of it yet.
  static void finish_abandoned();

  /// `place` is the engine's id, or kLeader.
  void join(std::int64_t place, const std::shared_ptr<Member>& member);
  [[nodiscard]] bool has_uneven_member();
  /// Finishes each member once.
  void finish(bool threw);
  /// From inside a graph: finishes when the outermost graph ends, or when autograd gives it up.
  void finish_with_graph();

 private:
  std::recursive_mutex mutex_;
  std::map<std::int64_t, std::weak_ptr<Member>> members_;
  bool owned_by_graph_ = false;
  std::atomic<bool> finished_ = false;
};

}  // namespace shardline
