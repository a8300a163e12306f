#include "engine/world/device_choice.h"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "engine/util/text.h"

namespace shardline {
namespace {

std::string listing(const std::vector<std::string>& visible) {
  if (visible.empty()) return "This process sees no GPU; devices=\"cpu\" trains without one";
  std::vector<std::string> rows;
  for (std::size_t i = 0; i < visible.size(); ++i) rows.push_back(text("{} ({})", i, visible[i]));
  return text("This process sees {}. Indices count within CUDA_VISIBLE_DEVICES, from 0", joined(rows));
}

int resolve(std::string entry, const std::string& list, const std::vector<std::string>& visible) {
  if (entry.starts_with("cuda:")) entry.erase(0, 5);
  std::vector<int> matches;
  for (int i = 0; i < static_cast<int>(visible.size()); ++i) {
    const bool by_uuid = entry.starts_with("GPU-") && visible[i].starts_with(entry);
    if (by_uuid || entry == std::to_string(i)) matches.push_back(i);
  }
  if (matches.size() == 1) return matches.front();
  throw std::invalid_argument(text("the device list '{}' names '{}', which {}. {}", list, entry,
                                   matches.empty() ? "does not exist" : "fits several GPUs",
                                   listing(visible)));
}

std::string isolation_advice(const std::vector<Member>& members) {
  // One index under one mask can mean two GPUs only if the kernel shows each process different devices.
  std::map<std::tuple<std::string, std::string, std::string>, int> first_with;
  for (int rank = 0; rank < std::ssize(members); ++rank) {
    const Member& member = members[rank];
    const int other =
        first_with.try_emplace({member.machine, member.mask, member.device}, rank).first->second;
    if (members[other].uuid == member.uuid) continue;
    return text(
        "Rank {} and rank {} on {} cannot see each other's GPUs, so NCCL may fail or lose NVLink. Under "
        "SLURM, ask for --gpus-per-node instead of --gpus-per-task, or add --gres-flags=allow-task-sharing "
        "to srun.",
        other, rank, member.host);
  }
  return "";
}

std::string shared_memory_advice(const std::vector<Member>& members) {
  // For each rank and communicator. torch.distributed has one, an engine one, and stage 3 across hosts a
  // third.
  constexpr std::int64_t kEach = 34'000'000;
  std::map<std::string, int> ranks;
  for (const Member& member : members) ++ranks[member.machine];
  for (const Member& member : members) {
    const std::int64_t needed = kEach * ranks[member.machine] * (ranks.size() > 1 ? 3 : 2);
    if (members.size() == 1 || member.shared_memory < 0 || member.shared_memory >= needed) continue;
    return text(
        "/dev/shm on {} has {} free, and NCCL may need {} there. Start the container with --shm-size=1g or "
        "--ipc=host. Under Kubernetes, mount an emptyDir with medium: Memory at /dev/shm.",
        member.host, bytes_text(static_cast<double>(member.shared_memory)),
        bytes_text(static_cast<double>(needed)));
  }
  return "";
}

}  // namespace

std::string normal_device_list(const std::string& list) {
  std::vector<std::string> entries = split_at(list, ',');
  for (std::string& entry : entries) {
    std::ranges::transform(entry, entry.begin(), [](unsigned char c) { return std::tolower(c); });
    if (entry.starts_with("gpu-")) entry.replace(0, 3, "GPU");
    if (entry == "gpu") entry = "cuda";
    if (entry == "cpu:0") entry = "cpu";
  }
  return joined(entries, ",");
}

std::string nccl_advice(const std::vector<Member>& members) {
  std::vector<std::string> lines{isolation_advice(members), shared_memory_advice(members)};
  std::erase(lines, "");
  return joined(lines, "\n");
}

int choose_device(const std::string& list, const std::vector<std::string>& visible, int local_rank) {
  if (list.empty() || list == "cuda") {
    if (visible.empty()) throw std::invalid_argument("a GPU was asked for. " + listing(visible));
    return local_rank % static_cast<int>(visible.size());
  }
  std::vector<std::string> entries = split_at(list, ',');
  if (entries.size() > 1 && entries.back().empty()) entries.pop_back();
  // Every entry is checked, so that all ranks refuse a wrong list alike.
  std::vector<int> indices;
  indices.reserve(entries.size());
  for (const std::string& entry : entries) indices.push_back(resolve(entry, list, visible));
  return indices[local_rank % indices.size()];
}

}  // namespace shardline
