#pragma once

#include "engine/plan/plan.h"
#include "engine/shard/communicator.h"

namespace shardline {

/// Holds gradients: whole ones in open buckets, and this rank's shard of their sum over ranks.
/// Its two subclasses are the two stages, and nothing else in the engine knows the stage.
class GradientStore {
 public:
  static std::unique_ptr<GradientStore> for_stage(int stage, const Plan& plan, Communicator& comm);
  virtual ~GradientStore() = default;

  /// Whether a backward with this hint reduces its buckets as they fill.
  [[nodiscard]] virtual bool reduces(bool last) const = 0;

  /// Where a slice's gradient goes, with its padding.
  struct Target {
    View view;
    bool add;  ///< It holds a gradient already.
  };
  /// Opens the bucket if need be. The caller must write all of the target.
  Target claim(SliceIndex at);
  /// Sends the bucket, with zeros where it has no gradient, and closes it.
  void reduce(int bucket);

  [[nodiscard]] bool is_open(int bucket) const { return buckets_[bucket].whole != nullptr; }
  /// Whether the bucket's shard holds a sum of this step.
  [[nodiscard]] bool is_summed(int bucket) const { return buckets_[bucket].summed; }
  [[nodiscard]] const View& shard(int bucket) const { return buckets_[bucket].shard; }

  /// Every rank's squared norm, `kPack` doubles apart. Compute may read it, and the shards, after.
  const View& gather_norms();

  /// Forgets one parameter's gradient.
  void discard(int parameter);
  /// Forgets all gradients, without a pass over them.
  void clear();
  /// Frees what the last step did not need.
  virtual void trim() {}

  /// Adds to `gradients` and `scratch`.
  virtual void count(Memory& memory) const;

 protected:
  /// Memory for a whole bucket.
  struct Buffer {
    View memory;
    std::unique_ptr<Event> released;  ///< When the last reduce that reads it ends.
  };

  GradientStore(const Plan& plan, Communicator& comm);
  virtual Buffer& acquire(int bucket) = 0;
  virtual void release(Buffer& buffer) = 0;
  /// Called once for each bucket, with its whole gradient.
  virtual View make_shard(const View& whole);

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] Communicator& comm() const { return comm_; }

 private:
  struct State {
    Buffer* whole = nullptr;
    std::vector<bool> written;  ///< For each slice of an open bucket.
    View shard;
    bool in_place = false;  ///< The shard is part of the whole gradient.
    bool summed = false;
    bool has_norm = false;  ///< Its partial sums are not zero.
  };

  View open(int bucket);
  [[nodiscard]] View partials(int bucket) const;

  const Plan& plan_;
  Communicator& comm_;
  std::vector<State> buckets_;
  View partials_;
  View scratch_;
  View norms_;
  std::unique_ptr<Event> comm_done_;
};

}  // namespace shardline
