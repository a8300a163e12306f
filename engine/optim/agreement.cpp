#include "engine/optim/agreement.h"

#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

void unite(std::vector<bool>& all, const std::vector<bool>& one) {
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = all[i] || one[i];
}

void require_alike(const StepReport& first, const StepReport& other, int other_rank, int rank) {
  std::string problem;
  if (other.engine != first.engine) {
    problem =
        text("rank {} stepped another engine than rank 0.\nStep the engines in the same order on all ranks.",
             other_rank);
  } else if (other.tally.passes != first.tally.passes) {
    problem = text(
        "rank {} made {} backward calls in this step, and rank 0 made {}.\nMake the same number on all "
        "ranks; one without data can pass weight=0.",
        other_rank, other.tally.passes, first.tally.passes);
  } else if (other.tally.weighted != first.tally.weighted) {
    problem = text(
        "rank {} passed weight to {} backward calls, and rank 0 to {}.\nPass it to all of them on all ranks.",
        other_rank, other.tally.weighted, first.tally.weighted);
  } else if (other.settings != first.settings) {
    problem = text(
        "the optimizer's settings or state on rank {} (lr {}) differ from rank 0's (lr {}).\nEach rank "
        "updates a part of the same weights, so step schedulers alike on all, with metrics averaged over "
        "ranks.",
        other_rank, other.lr, first.lr);
  }
  if (!problem.empty()) throw RankError(text("RankError on rank {}: {}", rank, problem));
}

void require_one_scale(const Tally& tally, int rank, bool loss_scaled) {
  std::string_view problem;
  if (tally.misscaled) {
    problem =
        "with precision=\"fp16\" the loss must be scaled, and by the engine that owns the parameters.\nCall "
        "engine.backward(loss) instead of loss.backward(). Two engines in one graph need bf16 or fp32.";
  } else if (tally.weighted != 0 && tally.weighted != tally.passes) {
    problem = "some backward calls of this step had a weight and some had none.\nPass weight to all of them.";
  } else if (tally.assigned && (loss_scaled || tally.weighted != 0)) {
    problem =
        "a gradient was assigned to p.grad, and cannot be scaled like the others, as weight and "
        "precision=\"fp16\" require.\nAdd its term to the loss instead.";
  }
  if (!problem.empty()) throw Error(text("step() on rank {}: {}", rank, problem));
}

}  // namespace

void StepReport::set_settings(const Settings& read, std::optional<double> max_norm,
                              const std::vector<PriorState>& adopted) {
  Packer packer;
  packer(read.group_of, max_norm.value_or(0));
  for (const kernels::Hyper& h : read.groups) {
    packer(h.lr, h.weight_decay, h.beta1, h.beta2, h.eps, h.momentum, h.dampening, h.decoupled, h.nesterov,
           h.maximize);
  }
  for (const PriorState& state : adopted) packer(state.steps);
  settings = std::hash<std::string>()(packer.bytes);
  lr = read.groups.empty() ? "none" : text("{}", read.groups.front().lr);
}

StepReport agree(const std::vector<StepReport>& reports, int rank, bool loss_scaled) {
  for (int r = 0; r < std::ssize(reports); ++r) {
    if (reports[r].failure.kind != Failure::Kind::none) reports[r].failure.raise(rank, r);
  }
  StepReport all = reports.front();
  for (int r = 1; r < std::ssize(reports); ++r) {
    const StepReport& report = reports[r];
    require_alike(reports.front(), report, r, rank);
    unite(all.used, report.used);
    unite(all.open, report.open);
    unite(all.trainable, report.trainable);
    unite(all.buffers.changed, report.buffers.changed);
    unite(all.buffers.reshaped, report.buffers.reshaped);
    all.tally.weight += report.tally.weight;
    all.tally.threw = all.tally.threw || report.tally.threw;
    all.tally.assigned = all.tally.assigned || report.tally.assigned;
    all.tally.misscaled = all.tally.misscaled || report.tally.misscaled;
    all.on_the_brink = all.on_the_brink || report.on_the_brink;
  }
  require_one_scale(all.tally, rank, loss_scaled);
  return all;
}

}  // namespace shardline
