// What the hosts tell each other at the start of step(), and what they conclude.
#pragma once

#include "engine/backward/gradients.h"
#include "engine/weights/model_weights.h"

namespace shardline {

/// What must be the same on all ranks. Only its digest travels, unless it is not.
struct StepIdentity {
  std::int64_t engine = 0;  ///< Which of the job's engines steps.
  int optimizer = -1;       ///< Which of its optimizers, or all.
  int parameters = 0;
  int passes = 0;
  int weighted = 0;
  Fingerprints gradient_edits{};
  Fingerprints state_edits{};
  std::uint64_t settings = 0;  ///< A digest of the groups and of the clipping.
  std::string lr{};            ///< To show if those differ.

  static void fields(auto& self, auto& visit) {
    visit(self.engine, self.optimizer, self.parameters, self.passes, self.weighted, self.gradient_edits,
          self.state_edits, self.settings, self.lr);
  }
};

struct StepReport {
  StepIdentity identity;
  GradientReport gradients;
  ModelWeights::Report weights;
  bool near_skip_limit = false;
  bool has_rivals = false;  ///< The process has other engines.
  bool stop_requested = false;

  static void flags(auto& self, auto& visit) {
    visit(self.gradients, self.weights, self.near_skip_limit, self.has_rivals, self.stop_requested);
  }
};

/// The sentences for optimizer state, of which `name` is the first that differs on `rank`.
std::string unlike_state(const std::string& name, int rank);

/// Collective. One report for all ranks: its flags are set where any rank's are, and its loss weight
/// is their sum. Throws on every rank if `make` throws on one, or if they cannot take the same step.
StepReport agree(const Team& team, const Call& call, bool loss_scaled,
                 const std::function<StepReport()>& make);

}  // namespace shardline
