#pragma once

#include "engine/model/initial_values.h"
#include "engine/shard/partition.h"
#include "engine/weights/packed_weight.h"

namespace shardline {

/// An engine's packed weights. They lie above the stores, which hold their bytes as any other frozen tensor.
class PackedWeights {
 public:
  explicit PackedWeights(Partition& partition) : partition_(partition) {}

  /// On rank 0, before anything has changed. Throws for a weight in memory that cannot be packed.
  static void require_finite(const std::vector<Item>& unmanaged, const InitialValues& initial);
  /// Collective. Replaces each item that is to be packed by one for its bytes, and returns those that it
  /// took. A weight gets its values, and gives up its memory, when `initial` is asked for its bytes.
  std::vector<Item> take(std::vector<Item>& unmanaged, InitialValues& initial);

  /// Packs again what was unpacked or replaced, if that changes no value. Local.
  void tidy();
  void forget_writes();
  /// Of those that are still packed.
  [[nodiscard]] std::vector<std::string> names() const;
  void count(Memory& memory) const;

 private:
  struct Held {
    at::Tensor tensor;
    std::shared_ptr<PackedWeight> weight;
    const c10::StorageImpl* astray = nullptr;  ///< Other memory, from which it could not be taken back.
  };

  /// Collective. Clears the packing of the weights that it would round a second time.
  void spare_rounded_ones(std::vector<Item>& unmanaged, const InitialValues& initial) const;
  void take_back(Held& held);

  Partition& partition_;
  std::shared_ptr<PackingServices> services_;
  std::vector<Held> held_;
};

}  // namespace shardline
