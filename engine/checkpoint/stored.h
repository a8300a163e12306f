#pragma once

#include <c10/util/FunctionRef.h>

#include <set>

#include "engine/checkpoint/manifest.h"
#include "engine/checkpoint/safetensors.h"

namespace shardline {

/// A checkpoint on the disk. It needs no model, and opens only the files that are asked for.
/// Every error is a FileError.
class StoredCheckpoint {
 public:
  explicit StoredCheckpoint(std::filesystem::path folder);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  struct Range {
    const std::string& tensor;
    Field field;
    std::int64_t begin;
    std::int64_t end;
  };
  /// Checks the pieces that hold any of the range, once each.
  void verify(const Range& range);
  void verify_all();
  /// Hands the range to `take` in flat chunks, each with the index of its first element.
  void read(const Range& range, const std::function<void(std::int64_t, const at::Tensor&)>& take);
  /// A whole field, in the tensor's shape.
  at::Tensor read_whole(const std::string& name, Field field);
  /// A rank's verified states, for each of kRandomKeys.
  std::vector<at::Tensor> random_states(int index);

 private:
  const SafetensorsFile& open(int index);
  /// Calls `visit` with each piece that holds any of the range, and where it is.
  void locate(const Range& range,
              c10::function_ref<void(const Piece&, const SafetensorsFile&, const StoredTensor&)> visit);

  std::filesystem::path folder_;
  Manifest manifest_;
  std::map<int, SafetensorsFile> files_;
  std::set<const Piece*> verified_;
};

}  // namespace shardline
