#pragma once

#include "engine/dispatch/write_watch.h"
#include "engine/model/initial_values.h"
#include "engine/shard/communicator.h"

namespace shardline {

/// What every rank holds whole: buffers, and unmanaged parameters, which are in no optimizer of the engine.
class UnshardedTensors {
 public:
  UnshardedTensors(Kernels& kernels, Communicator& comm) : kernels_(kernels), comm_(comm) {}

  /// Collective. Moves and casts them, and gives all ranks rank 0's of those that are not local.
  void place(const std::vector<Item>& parameters, const std::vector<Item>& buffers, InitialValues& initial);

  /// One flag for each persistent buffer.
  struct Changes {
    std::vector<bool> changed;
    std::vector<bool> reshaped;  ///< It no longer has the layout that the ranks agreed on.

    static void flags(auto& self, auto& visit) { visit(self.changed, self.reshaped); }
  };
  Changes changes(const Registry& registry);
  /// Collective. Gives all ranks rank 0's values of the buffers that changed and kept their layout.
  void synchronize(const Changes& on_any_rank);

 private:
  struct Buffer : Item {
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
    bool is_statistic;
    WriteWatch watch{};
    bool warned = false;
  };

  void broadcast(const std::vector<at::Tensor>& tensors);

  Kernels& kernels_;
  Communicator& comm_;
  std::vector<Buffer> buffers_;
  View staging_;
};

}  // namespace shardline
