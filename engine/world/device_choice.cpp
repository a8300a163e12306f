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
