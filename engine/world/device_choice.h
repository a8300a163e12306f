// Which GPU a rank takes. Plain data, so that it is tested without one.
#pragma once

#include <string>
#include <vector>

#include "engine/world/member.h"

namespace shardline {

/// `list` as the other functions expect it, for spellings such as "CPU", "cpu:0", "GPU" and "CUDA:1".
std::string normal_device_list(const std::string& list);

/// The index in `visible` (UUIDs, in the order of the visibility mask) that `local_rank` takes from
/// `list`, or from all of them if `list` is empty. Ranks wrap around, which serves one GPU per task;
/// the rendezvous then refuses two on one GPU. Throws std::invalid_argument, listing what exists.
int choose_device(const std::string& list, const std::vector<std::string>& visible, int local_rank);

/// What to tell the user if the job was started in a way that NCCL may fail in, or else nothing: ranks of
/// one host cannot see each other's GPUs, or /dev/shm is small.
std::string nccl_advice(const std::vector<Member>& members);

}  // namespace shardline
