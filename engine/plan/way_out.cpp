#include "engine/plan/way_out.h"

#include "engine/plan/stage.h"
#include "engine/util/text.h"

namespace shardline {

std::vector<std::string> way_out(const std::string& device, const Memory& held, const Plan& plan,
                                 const Plan& frozen, std::int64_t packable, const EstimateOptions& present) {
  const auto size = [](std::int64_t bytes) { return bytes_text(static_cast<double>(bytes)); };
  const std::int64_t needed = estimate(plan, frozen, 0, present).total;
  std::int64_t least = needed;
  std::vector<std::string> settings;
  for (EstimateOptions next = present; next.stage < kLastStage || next.offload != Offload::all;) {
    if (next.stage < kLastStage) {
      ++next.stage;
    } else {
      next.offload = next.offload == Offload::none ? Offload::optimizer : Offload::all;
    }
    const std::int64_t bytes = estimate(plan, frozen, 0, next).total;
    if (20 * bytes > 19 * least) continue;  // Under 5% is not worth a restart.
    least = bytes;
    std::vector<std::string> changes;
    if (next.stage != present.stage) changes.push_back(text("stage={}", next.stage));
    if (next.offload != present.offload) changes.push_back(text("offload=\"{}\"", name_of(next.offload)));
    settings.push_back(text("{} ({})", joined(changes, " with "), size(bytes)));
  }
  const std::int64_t saved =
      packable /
      (sharding_of(present.stage).parameters ? std::min(present.ranks, present.ranks_per_host) : 1);
  const bool on_card = !offloaded_of(present.stage, present.offload, false).parameters;
  const std::string packing =
      on_card && 20 * saved > needed
          ? text(" quantize=\"nf4\" would save about {}, but rounds the frozen weights.", size(saved))
          : "";
  return {text("shardline holds {} on {}: {} of weights, {} of gradients, {} of optimizer state and {} of "
               "buffers. Under Adam, these settings need about {}.",
               size(held.total), device, size(held.parameters), size(held.gradients), size(held.optimizer),
               size(held.scratch), size(needed)),
          (settings.empty()
               ? "No stage or offload needs less. A smaller bucket_bytes or cache_bytes shrinks the buffers."
               : text("To need less, try {}.", joined(settings, ", then "))) +
              packing,
          "Activations come on top of that. A smaller micro-batch or activation checkpointing shrinks them."};
}

}  // namespace shardline
