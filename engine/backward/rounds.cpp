#include "engine/backward/rounds.h"

#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {

Round Round::agreed(const Communicator& comm, std::int64_t engine) const {
  const Reduced all = comm.team().reduce(
      call(comm), {.flags = flags_of(*this), .digest = static_cast<std::uint64_t>(engine)});
  if (all.dissenter >= 0) {
    throw RankError(
        text("RankError on rank {}: rank {} is at another engine than rank 0.\nWith uneven=True, step one "
             "engine before the first backward of the next.",
             comm.team().rank(), all.dissenter));
  }
  Round round;
  FlagReader(all.flags)(round);
  return round;
}

}  // namespace shardline
