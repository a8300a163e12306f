#pragma once

#include "engine/comm/group.h"

namespace shardline {

std::unique_ptr<Group> nccl_group(const Team& team, Kernels& kernels, const GroupOptions& options);

}  // namespace shardline
