#pragma once

#include <unordered_map>

#include "engine/dispatch/dispatch.h"
#include "engine/model/inventory.h"
#include "engine/shard/communicator.h"

namespace shardline {

/// A part of this rank's shard of a bucket.
struct OwnedSlice : Slice {
  int bucket;
};

struct Parameter : Item {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> order;  ///< Of its dimensions in memory.
  std::vector<std::int64_t> strides;
  View home;  ///< Its place in a block.
  std::vector<OwnedSlice> owned;
};

/// Reports uses of parameters while it is armed. It outlives the engine, as the parameters do.
struct UseSignal {
  std::atomic<bool> armed = false;
  std::mutex mutex;
  std::function<void(int parameter)> on_use;
};

/// The optimizer's parameters as views into flat blocks. Storage and ownership never change.
class FlatParameters {
 public:
  FlatParameters(const Inventory& inventory, const Plan& plan, Communicator& comm);

  /// Collective. Moves the parameters in, a block at a time so that the model is never held twice.
  /// `keep_master` receives this rank's shard in fp32 for each bucket that casting rounds.
  void move_in(const std::function<void(int bucket, const at::Tensor& master)>& keep_master);

  /// Whether the tensor still lies in its block.
  [[nodiscard]] bool at_home(int parameter) const;
  /// Takes in the values of a parameter that was given other memory, as by `p.data = x`,
  /// torch::load or cuDNN's flatten_parameters().
  void bring_home(int parameter);

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] int count() const { return static_cast<int>(parameters_.size()); }
  [[nodiscard]] const Parameter& operator[](int parameter) const { return parameters_[parameter]; }
  [[nodiscard]] auto begin() const { return parameters_.begin(); }
  [[nodiscard]] auto end() const { return parameters_.end(); }
  [[nodiscard]] std::optional<int> index_of(const at::Tensor& tensor) const;

  [[nodiscard]] View bucket(int bucket) const;
  [[nodiscard]] View shard(int bucket) const;
  /// Whether any of the bucket's parameters requires a gradient.
  [[nodiscard]] bool trainable(int bucket) const;
  /// "first ... last (7 tensors)".
  [[nodiscard]] std::string names_in(int bucket) const;
  [[nodiscard]] UseSignal& use_signal() const { return *signal_; }
  [[nodiscard]] std::int64_t held_bytes() const;

  /// Tells autograd and autocast that the values changed, which writes to a block do not.
  void mark_changed(const std::vector<bool>& parameters) const;

 private:
  void fill_bucket(int bucket, const std::function<void(int, const at::Tensor&)>& keep_master);
  [[nodiscard]] at::Tensor home_tensor(int parameter) const;

  const Plan& plan_;
  Communicator& comm_;
  std::vector<Parameter> parameters_;
  std::unordered_map<const void*, int> indices_;
  std::vector<View> blocks_;
  std::shared_ptr<UseSignal> signal_ = std::make_shared<UseSignal>();
};

}  // namespace shardline
