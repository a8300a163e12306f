#pragma once

#include "engine/shard/communicator.h"
#include "engine/shard/copier.h"
#include "engine/shard/parameter_table.h"

namespace shardline {

/// Keeps shards in host memory, and passes them through two device buffers for the kernels of a step. Such a
/// shard has a device address too, so whatever else reads or writes it is merely slow.
class Offloader {
 public:
  Offloader(const Job& job, const Options& options, DeviceContext& device, Communicator& comm);
  ~Offloader() { comm_.drain(); }

  [[nodiscard]] const Sharding& offloads() const { return offloads_; }
  /// For weights that went to host memory unasked. Before reserve().
  void offload_parameters();
  /// Zeros in host memory.
  [[nodiscard]] View allocate(DType dtype, std::int64_t count) const;
  /// Makes the buffers large enough for every bucket that trains. All lanes must be idle.
  void reserve(const ParameterTable& table);

  struct Operand {
    View home;  ///< One that is undefined or not offloaded is used where it is.
    bool read = true;
    bool written = true;
  };

  /// One bucket's operands, from prefetch() to release(). Two may be on their way at a time.
  struct Batch {
    std::vector<View> views;  ///< For the kernel, in the order of the operands.
    std::vector<Operand> operands;
    int bucket;
    std::optional<std::size_t> buffer{};
    bool uploads = false;
  };

  /// Starts to upload the operands that are read, after all that compute has been given.
  [[nodiscard]] Batch prefetch(int bucket, std::vector<Operand> operands);
  /// Holds back `lane` until the views can be used.
  void acquire(const Batch& batch, Lane lane);
  /// Starts to download the operands that are written, after all that `lane` has been given.
  void release(const Batch& batch, Lane lane);
  /// Orders later compute after all downloads.
  void finish();

  /// Adds to `scratch`.
  void count(Memory& memory) const;

 private:
  struct Buffer {
    View memory;
    std::unique_ptr<Event> ready;
    std::unique_ptr<Event> stored;  ///< Its last batch has been used and downloaded.
    int bucket = -1;
  };

  void start();

  Sharding offloads_;
  const Job& job_;
  DeviceContext& device_;
  Communicator& comm_;
  std::optional<Copier> copier_;
  std::array<Buffer, kStagingBuffers> buffers_;
  /// Buffers that a thawed bucket has outgrown. A lane may still be using them, so they stay until reserve().
  std::vector<View> outgrown_;
  std::int64_t largest_bytes_ = 0;  ///< That any bucket needs, trained or not.
  std::size_t turn_ = 0;
  Event* downloading_ = nullptr;
};

/// Adds the view's allocation to `memory.host` if it is offloaded, and otherwise to `on_device`.
inline void count_view(const View& view, Memory& memory, std::int64_t& on_device) {
  (view.offloaded ? memory.host : on_device) += view.held_bytes();
}

}  // namespace shardline
