// Options and results of saving and loading. See docs/checkpoints.md.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

namespace shardline {

class BackgroundSave;

struct SaveOptions {
  /// False leaves out frozen weights, and stores a digest that a load compares with the model's.
  bool frozen = true;
  /// False returns once the state has been copied to host memory, and writes in the background.
  bool wait = true;
  /// Stored beside `extra`, at any size. Rank 0's are kept.
  std::map<std::string, at::Tensor> tensors{};
};

/// A save that may still be writing. Dropping it does not stop the save.
class PendingSave {
 public:
  /// Stands for a save that has finished.
  PendingSave() = default;

  /// Collective. Returns once the checkpoint is in place, or throws CheckpointError.
  void wait() const;

  /// Internal.
  explicit PendingSave(std::shared_ptr<BackgroundSave> save) : save_(std::move(save)) {}

 private:
  std::shared_ptr<BackgroundSave> save_;
};

struct ExportOptions {
  /// Above zero, the target is a folder of parts with at most this many bytes of tensors, and an index.
  std::int64_t max_shard_size = 0;
};

struct LoadWeightsOptions {
  /// False loads the names that match, and returns the others. Their shapes must still fit.
  bool strict = true;
};

struct IncompatibleKeys {
  std::vector<std::string> missing_keys;     ///< In the model, and not in the source.
  std::vector<std::string> unexpected_keys;  ///< In the source, and not in the model.
};

}  // namespace shardline
