#pragma once

#include "engine/profile/timeline.h"

namespace shardline {

/// An engine's device: its lanes, kernels and group. Every collective starts here, after all that
/// compute has been given so far, and marks its end in an event.
class Communicator {
 public:
  /// Collective. No `whole` that is reduced may be larger than `largest_bytes`.
  Communicator(std::shared_ptr<Job> job, const Options& options, std::int64_t largest_bytes);
  ~Communicator();

  /// Begins a call of the user's, on whichever stream is current. `call` must be a literal.
  void enter(const char* call);

  /// `bucket` labels the span, and is negative for other memory.
  void reduce_scatter(int bucket, const View& whole, const Sum& sum, Event& done);
  void all_gather(int bucket, const View& whole, Event& done);
  /// Runs `work`, which makes one call on the group, on the comm lane.
  void launch(SpanKind kind, int bucket, const View& operand, Event& done, std::function<void()> work);
  /// Rank 0's bytes, ordered before later compute.
  void broadcast(const View& view);

  /// Holds compute back until `done`.
  void wait(Event& done);

  template <class T>
  std::vector<T> exchange(const T& value) {
    return job_->team.all_gather({call_, timeout_}, value);
  }
  void together(const std::function<void()>& work) { job_->team.together({call_, timeout_}, work); }

  [[nodiscard]] std::unique_ptr<Event> make_event() { return streams_->make_event(false); }
  [[nodiscard]] Job& job() const { return *job_; }
  [[nodiscard]] Streams& streams() const { return *streams_; }
  [[nodiscard]] Kernels& kernels() const { return *kernels_; }
  [[nodiscard]] Group& group() const { return *group_; }
  [[nodiscard]] Timeline& timeline() { return timeline_; }
  [[nodiscard]] std::int64_t largest_bytes() const { return largest_bytes_; }

 private:
  std::shared_ptr<Job> job_;
  double timeout_;
  bool serial_;
  std::int64_t largest_bytes_;
  const char* call_ = "ShardedEngine()";
  std::unique_ptr<Streams> streams_;
  std::unique_ptr<Kernels> kernels_;
  std::unique_ptr<Group> group_;
  Timeline timeline_;
  std::unique_ptr<Event> issued_;
  std::unique_ptr<Event> broadcast_;
};

}  // namespace shardline
