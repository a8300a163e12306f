#pragma once

#include "engine/model/inventory.h"
#include "engine/shard/communicator.h"

namespace shardline {

/// What every rank holds whole: buffers, and parameters that are not in the optimizer.
class Replicas {
 public:
  /// Collective. Moves and casts them, and gives all ranks rank 0's.
  Replicas(const Inventory& inventory, Communicator& comm);

  /// One flag for each persistent buffer.
  struct Changes {
    std::vector<bool> changed;
    std::vector<bool> reshaped;  ///< It no longer has the layout that the ranks agreed on.
  };
  Changes changes(const Registry& registry);
  /// Collective. Gives all ranks rank 0's values of the buffers that changed and kept their layout.
  void synchronize(const Changes& on_any_rank);

  [[nodiscard]] const std::vector<Item>& outsiders() const { return outsiders_; }
  /// Collective. Averages the gradients of `outsiders`, which another optimizer may go on to use.
  void average_gradients(const std::vector<const Item*>& outsiders);

  [[nodiscard]] std::int64_t parameter_bytes() const;

 private:
  struct Buffer : Item {
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
    std::int64_t version;
    bool is_statistic;
  };

  void broadcast(const std::vector<at::Tensor>& tensors);
  void average(const View& values);

  Communicator& comm_;
  std::vector<Item> outsiders_;
  std::vector<Buffer> buffers_;
  View staging_;
  std::unique_ptr<Event> done_;
};

}  // namespace shardline
