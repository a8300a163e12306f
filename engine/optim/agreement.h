// What the hosts tell each other at the start of step(), and what they conclude.
#pragma once

#include "engine/optim/shard_optimizer.h"
#include "engine/shard/passes.h"
#include "engine/util/failure.h"

namespace shardline {

struct StepReport {
  Failure failure;
  std::int64_t engine = 0;  ///< Which of the job's engines steps.
  Tally tally;
  std::vector<bool> used;       ///< For each parameter.
  std::vector<bool> open;       ///< For each bucket: it holds gradients that were not sent.
  std::vector<bool> trainable;  ///< For each bucket.
  Replicas::Changes buffers;
  std::vector<int> order;    ///< Rank 0's, if it has seen a better one.
  std::size_t settings = 0;  ///< A digest.
  std::string lr;            ///< To show if the digests differ.
  bool on_the_brink = false;

  void set_settings(const Settings& read, std::optional<double> max_norm,
                    const std::vector<PriorState>& adopted);

  static void fields(auto& self, auto& visit) {
    visit(self.failure, self.engine, self.tally, self.used, self.open, self.trainable, self.buffers.changed,
          self.buffers.reshaped, self.order, self.settings, self.lr, self.on_the_brink);
  }
};

/// One report for all ranks: its flags are set where any rank's are, and its weight is their sum.
/// Throws, alike on every rank, if one has failed or they cannot take the same step.
StepReport agree(const std::vector<StepReport>& reports, int rank, bool loss_scaled);

}  // namespace shardline
