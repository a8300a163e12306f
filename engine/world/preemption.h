#pragma once

#include "engine/world/job.h"

namespace shardline {

/// Whether any rank had received SIGTERM or SIGUSR1 when the last step began. All ranks get the same
/// answer, with no exchange of its own. From the first call on, those signals no longer end the process.
bool preempted(Job& job);

/// For a rank's helper process, which launchers signal together with the rank. From now on it ignores
/// those signals, except for a SIGTERM from its parent.
void ignore_preemption();

}  // namespace shardline
