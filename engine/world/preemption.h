#pragma once

#include "engine/world/job.h"

namespace shardline {

/// Whether any rank had received SIGTERM or SIGUSR1 when the last step began. All ranks get the same
/// answer, with no exchange of its own. From the first call on, those signals no longer end the process.
bool preempted(Job& job);

}  // namespace shardline
