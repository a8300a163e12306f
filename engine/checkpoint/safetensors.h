// The safetensors format: a length, a JSON header, and the tensors' bytes with no gaps.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>

#include "engine/util/files.h"

namespace shardline {

/// "F32". Empty for a dtype that the format lacks.
std::string_view dtype_name(c10::ScalarType dtype);
/// Undefined for a name that is none of torch's dtypes.
c10::ScalarType dtype_named(std::string_view name);
std::int64_t byte_count(c10::ScalarType dtype, const std::vector<std::int64_t>& shape);

/// Calls `visit` with the first element and the count of each chunk of a range. A chunk is what is
/// read or written at once, so it bounds the memory that a save or a load needs.
void for_each_chunk(c10::ScalarType dtype, std::int64_t begin, std::int64_t end,
                    const std::function<void(std::int64_t, std::int64_t)>& visit);

/// Returns `count` elements from `begin`, as a flat tensor on any device. It is called in order.
using Producer = std::function<at::Tensor(std::int64_t begin, std::int64_t count)>;
/// Produces the elements of `get()` as they would lie in `dim_order`, holding it only meanwhile.
Producer producer_of(std::function<at::Tensor()> get, std::vector<std::int64_t> dim_order);
/// The dimension order of a contiguous tensor.
std::vector<std::int64_t> row_major(std::size_t dimensions);

struct OutgoingTensor {
  std::string name;
  c10::ScalarType dtype;
  std::vector<std::int64_t> shape;
  Producer produce;
  std::uint32_t checksum = 0;  ///< Set by the write.

  /// Hands its bytes to `take` chunk by chunk, in host memory.
  void stream(const std::function<void(std::string_view)>& take) const;
};

using Metadata = std::map<std::string, std::string>;

/// Writes wider dtypes first, and otherwise keeps the order. Returns the header's checksum.
std::uint32_t write_safetensors(File& file, std::vector<OutgoingTensor>& tensors, Metadata metadata = {});

/// A tensor in a file. Every error is a FileError.
struct StoredTensor {
  std::string dtype_name;
  c10::ScalarType dtype;  ///< Undefined if torch has none for it. Such a tensor cannot be read.
  std::vector<std::int64_t> shape;
  std::int64_t begin;  ///< In bytes, from the start of the file.
  std::int64_t end;

  /// A flat tensor on the CPU.
  [[nodiscard]] at::Tensor read(const File& file, std::int64_t first, std::int64_t count) const;
  [[nodiscard]] std::uint32_t checksum(const File& file) const;
};

struct SafetensorsHeader {
  std::map<std::string, StoredTensor> tensors;
  Metadata metadata;
  std::int64_t bytes = 0;

  /// Checks `checksum`, where given, before it parses anything. Throws FileError.
  static SafetensorsHeader read(const File& file, std::optional<std::uint32_t> checksum = {});
};

}  // namespace shardline
