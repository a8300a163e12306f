#pragma once

#include <ATen/core/Tensor.h>

#include "engine/util/files.h"

namespace shardline {

/// A tensor that lies in a file as it is, row by row, so that any rank can read any part of it.
struct FileTensor {
  std::shared_ptr<const File> file;
  std::int64_t offset;
  c10::ScalarType dtype;

  /// Fills a flat tensor, of any dtype and on any device, with the elements from `first` on.
  void read(std::int64_t first, const at::Tensor& to) const;
};

}  // namespace shardline
