#include "engine/plan/way_out.h"

#include <algorithm>

#include "engine/util/text.h"

namespace shardline {

std::vector<std::string> way_out(const std::string& device, const Memory& held, const CardUse& card,
                                 FitQuestion question) {
  const auto size = [](std::int64_t bytes) { return bytes_text(static_cast<double>(bytes)); };
  const EstimateOptions& present = question.present;
  const bool is_mapped =
      sharding_of(present.stage).parameters && std::min(present.ranks, present.ranks_per_host) > 1;
  const std::int64_t mapped = is_mapped ? held.parameters : 0;
  const std::int64_t others = std::max<std::int64_t>(0, card.tensors - (held.total - mapped));
  question.memory = card.capacity;
  question.allowance = std::max<std::int64_t>(0, card.outside - mapped);
  question.passes.front().activations = others;

  std::vector<std::string> lines{
      text("shardline holds {} on {}: {}.", size(held.total), device,
           Breakdown{held.parameters, held.gradients, held.optimizer, held.scratch}.text()),
      text("Activations and other tensors had reached {}, and CUDA, NCCL and other processes have {}. With "
           "that much, a step needs:",
           size(others), size(*question.allowance))};
  std::ranges::move(question.bars(), std::back_inserter(lines));
  // The activations had not reached their peak.
  FitQuestion cautious = question;
  cautious.passes.front().activations *= 2;
  Candidate best = (cautious.fits(cautious.best()) ? cautious : question).best();
  if (!question.fits(question.weigh(best.options, 0))) {  // then the smallest that keeps the result
    const std::vector<Candidate> all = question.candidates();
    best = *std::prev(std::ranges::find(all, true, &Candidate::rounds));
  }
  if (FitQuestion::arguments(best.options) != FitQuestion::arguments(present)) {
    lines.push_back(text("To need less, try {}. {}", FitQuestion::arguments(best.options),
                         best.rounds ? text("That changes the result: {}.", question.changes(best))
                                     : "The result stays the same."));
  }
  lines.emplace_back(
      "A smaller micro-batch or activation checkpointing shrinks the activations. shardline.plan() predicts "
      "their peak.");
  return lines;
}

}  // namespace shardline
