#include "engine/util/failure.h"

#include <c10/util/Exception.h>

#include "engine/util/text.h"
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

}  // namespace shardline
