#include "engine/optim/agreement.h"

#include "engine/shard/flags.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

std::string difference(const StepIdentity& first, const StepIdentity& other, int other_rank) {
  if (other.engine != first.engine || other.optimizer != first.optimizer) {
    return text("rank {0} stepped another {1} than rank 0.\nStep the {1}s in the same order on all ranks.",
                other_rank, other.engine != first.engine ? "engine" : "optimizer");
  }
  if (other.passes != first.passes) {
    return text(
        "rank {} made {} backward calls in this step, and rank 0 made {}.\nMake the same number on all "
        "ranks; one without data can pass weight=0. Or wrap the model with uneven=True.",
        other_rank, other.passes, first.passes);
  }
  if (other.weighted != first.weighted) {
    return text(
        "rank {} passed weight to {} backward calls, and rank 0 to {}.\nPass it to all of them on all ranks.",
        other_rank, other.weighted, first.weighted);
  }
  if (const auto name = first.gradient_edits.first_unlike(other.gradient_edits)) {
    return text(
        "rank {} scaled, clipped, edited or dropped other gradients than rank 0, or by other numbers, first "
        "{}.\nEach rank holds a part of the same gradients, so edit p.grad alike on all. For a loss's share "
        "of "
        "the mean, pass weight to backward(). Under uneven=True, a rank that made no backward has no p.grad "
        "to clip, so use max_grad_norm.",
        other_rank, *name);
  }
  if (const auto name = first.state_edits.first_unlike(other.state_edits))
    return unlike_state(*name, other_rank);
  const auto rate = [&](const StepIdentity& of) {
    return first.lr == other.lr ? "" : text(" (lr {})", of.lr);
  };
  return text(
      "the optimizer's settings on rank {}{} differ from rank 0's{}.\nEach rank updates a part of the same "
      "weights, so step schedulers alike on all, with metrics averaged over ranks.",
      other_rank, rate(other), rate(first));
}

void require_one_scale(const BackwardCounts& counts, int rank, bool loss_scaled) {
  std::string_view problem;
  if (counts.misscaled) {
    problem =
        "with precision=\"fp16\" the loss must be scaled, and by the engine that owns the parameters.\nCall "
        "engine.backward(loss) instead of loss.backward(). Two engines in one graph need bf16 or fp32.";
  } else if (counts.weighted != 0 && counts.weighted != counts.passes) {
    problem = "some backward calls of this step had a weight and some had none.\nPass weight to all of them.";
  } else if (counts.assigned && (loss_scaled || counts.weighted != 0)) {
    problem =
        "a gradient was assigned to p.grad, and cannot be scaled like the others, as weight and "
        "precision=\"fp16\" require.\nAdd its term to the loss instead.";
  } else if (counts.carried && counts.weighted != 0) {
    problem =
        "some gradients were left over from before another optimizer's step, and cannot be part of a "
        "weighted "
        "mean.\nCall zero_grad() on them, or pass no weight.";
  }
  if (!problem.empty()) throw Error(text("step() on rank {}: {}", rank, problem));
}

}  // namespace

std::string unlike_state(const std::string& name, int rank) {
  return text(
      "the optimizer's state on rank {} was edited or loaded otherwise than on rank 0, first for {}.\nEach "
      "rank "
      "holds a part of the same state, so edit it alike on all.",
      rank, name);
}

StepReport agree(const Team& team, const Call& call, bool loss_scaled,
                 const std::function<StepReport()>& make) {
  StepReport report;
  const Reduced all = team.reduce_together(call, [&] {
    report = make();
    return Report{flags_of(report),
                  {report.gradients.counts.loss_weight},
                  std::hash<std::string>()(to_wire(report.identity))};
  });
  if (all.dissenter >= 0) {
    const StepIdentity first = team.broadcast(call, report.identity);
    const StepIdentity other = team.broadcast(call, report.identity, all.dissenter);
    throw RankError(text("RankError on rank {}: {}", team.rank(), difference(first, other, all.dissenter)));
  }
  FlagReader(all.flags)(report);
  report.gradients.counts.loss_weight = all.sums.front();
  require_one_scale(report.gradients.counts, team.rank(), loss_scaled);
  return report;
}

}  // namespace shardline
