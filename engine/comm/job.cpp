#include "engine/comm/job.h"

#include "engine/plan/text.h"
#include "shardline/errors.h"

namespace shardline {

Failure Failure::current() {
  try {
    throw;
  } catch (const PlacementError& error) {
    return {Kind::placement, error.what()};
  } catch (const CheckpointError& error) {
    return {Kind::checkpoint, error.what()};
  } catch (const c10::Error& error) {
    return {Kind::other, error.what_without_backtrace()};
  } catch (const std::exception& error) {
    return {Kind::other, error.what()};
  } catch (...) {
    return {Kind::other, "an exception of unknown type"};
  }
}

void Failure::raise(int rank, int origin) const {
  // These two name the rank that they come from.
  if (kind == Kind::placement) throw PlacementError(message);
  if (kind == Kind::checkpoint) throw CheckpointError(message);
  throw RankError(text("RankError on rank {}: rank {} failed: {}", rank, origin, message));
}

void Job::together(std::string_view call, double timeout, const std::function<void()>& work) const {
  Failure own;
  std::exception_ptr thrown;
  try {
    work();
  } catch (...) {
    own = Failure::current();
    thrown = std::current_exception();
    if (watchdog->failed()) throw;
  }
  const std::vector<Failure> failures = watchdog->exchange(call, own, timeout);
  if (thrown) std::rethrow_exception(thrown);
  for (int r = 0; r < size; ++r) {
    if (failures[r].kind != Failure::Kind::none) failures[r].raise(rank, r);
  }
}

}  // namespace shardline
