#pragma once

#include "engine/dispatch/write_watch.h"
#include "engine/shard/partition.h"

namespace shardline {

/// Did the user write this weight, and did all ranks write the same? It knows a weight only as the model's
/// tensor, so it answers for every store.
class WeightEdits {
 public:
  explicit WeightEdits(Partition& partition) : partition_(partition) {}

  /// For a weight that a store has taken in. A local one may differ, and is left out. Follow it with watch().
  void add(const Item& item);
  /// The ranks' weights are alike, as after an update.
  void watch();

  /// One flag of each kind for each weight. Over all ranks, any of them may be set together.
  struct Report {
    std::vector<bool> written;
    std::vector<bool> pointed_to;  ///< See WriteWatch::Sign::pointer.
    std::vector<bool> untouched;

    static void flags(auto& self, auto& visit) { visit(self.written, self.pointed_to, self.untouched); }
  };
  [[nodiscard]] Report report() const;

  /// Collective, before the step with that number. Throws RankError for a weight that differs between the
  /// ranks. On an accelerator, one that they all keep writing is left to the late comparison.
  void verify(const Report& on_any_rank, std::int64_t step);
  /// The same between steps, with an exchange of its own, and for all weights at once.
  void verify_now(bool frozen_only);

 private:
  struct Weight {
    Item item;
    WriteWatch watch{};
    std::int64_t last_step = INT32_MIN;  ///< Before which all ranks wrote it.
    std::int64_t in_a_row = 0;           ///< Steps up to that one.
  };

  void require_alike(const Fingerprints& weights) const;

  Partition& partition_;
  std::vector<Weight> weights_;
};

}  // namespace shardline
