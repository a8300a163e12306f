#pragma once

#include "engine/shard/device_context.h"

namespace shardline {

/// Launches a team's collectives on tensors. Each runs on the comm lane, after all that compute has
/// been given so far, and marks its end in an event.
class Communicator {
 public:
  /// Collective. No `whole` that is reduced may be larger than `largest_bytes`. `shards` is `team`, numbered
  /// by the shard that each rank owns, where that differs.
  Communicator(const Job& job, Team team, DeviceContext& device, const Options& options,
               std::int64_t largest_bytes, const std::optional<Team>& shards = {});
  ~Communicator();

  /// A call of the user's, on whichever stream is current. Calls may nest.
  class Entered {
   public:
    /// `call` must be a literal.
    Entered(Communicator& comm, const char* call);
    Entered(Entered&& other) noexcept : comm_(std::exchange(other.comm_, nullptr)), outer_(other.outer_) {}
    ~Entered();

   private:
    Communicator* comm_;
    const char* outer_;
  };
  /// The call that is in progress, or null.
  [[nodiscard]] const char* entered() const { return call_; }
  [[nodiscard]] const char* call_name() const;
  /// For the team's host collectives within that call.
  [[nodiscard]] Call call() const { return {call_name(), timeout_}; }
  [[nodiscard]] const Team& team() const { return team_; }
  /// The shard that this rank owns. Transfers name their peers by this number too.
  [[nodiscard]] int position() const { return position_; }

  /// `bucket` labels the span, and is negative for other memory.
  void reduce_scatter(int bucket, const View& whole, const Sum& sum, Event& done);
  /// For a local bucket. The sum is all of `whole`, counted once for each rank.
  void reduce_alone(int bucket, const View& whole, const Sum& sum, Event& done);
  void all_gather(int bucket, const View& whole, Event& done);
  /// Runs `work`, which makes one call on the group, on the comm lane.
  void launch(SpanKind kind, int bucket, const View& operand, Event& done, std::function<void(Group&)> work);

  // Later compute is ordered after these three.
  /// On the device, all that any rank's compute was given comes before all that any is given next.
  void fence();
  void broadcast(const View& view);
  /// As Group::all_to_all(), except that a transfer may be empty, or for this rank.
  void all_to_all(std::vector<Transfer> sends, std::vector<Transfer> receives);

  /// Connects each pair of ranks now, which a transport may otherwise leave to the first all_to_all().
  void connect_pairs();

  /// Holds compute back until `done`.
  void wait(Event& done);
  /// Waits on the host until all lanes are idle.
  void drain() { device_.streams->drain(); }
  [[nodiscard]] std::unique_ptr<Event> make_event() { return device_.streams->make_event(false); }

  /// Raises `largest_bytes`. Waits for all lanes.
  void reserve(std::int64_t bytes);
  [[nodiscard]] std::int64_t largest_bytes() const { return largest_bytes_; }
  [[nodiscard]] std::string_view transport() const { return group_->name(); }
  [[nodiscard]] std::int64_t scratch_bytes() const { return group_->scratch_bytes(); }

 private:
  void enqueue(SpanKind kind, int bucket, std::int64_t bytes, Event& done, std::function<void(Group&)> work);

  Team team_;
  int position_;
  DeviceContext& device_;
  double timeout_;
  bool serial_;
  std::int64_t largest_bytes_;
  std::atomic<const char*> call_ = nullptr;
  std::unique_ptr<Group> group_;
  std::unique_ptr<Event> issued_;
  std::unique_ptr<Event> done_;
  View fence_;
};

}  // namespace shardline
