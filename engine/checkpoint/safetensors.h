// The safetensors format: a length, a JSON header, and the tensors' bytes with no gaps.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>

#include "engine/util/files.h"

namespace shardline {

/// "F32". Empty for a dtype that the format lacks.
std::string_view dtype_name(c10::ScalarType dtype);
/// Throws Malformed.
c10::ScalarType dtype_named(const std::string& name);

/// Bytes that are read or written at once. It bounds the memory that a save or a load needs.
constexpr std::int64_t kChunkBytes = 512 << 10;

/// Returns `count` elements from `begin`, as a flat tensor on any device.
using Producer = std::function<at::Tensor(std::int64_t begin, std::int64_t count)>;

struct OutgoingTensor {
  std::string name;
  c10::ScalarType dtype;
  std::vector<std::int64_t> shape;
  Producer produce;
  std::uint32_t checksum = 0;  ///< Set by the write.
};

/// Returns the header's checksum.
std::uint32_t write_safetensors(File& file, std::vector<OutgoingTensor>& tensors);

struct StoredTensor {
  c10::ScalarType dtype;
  std::vector<std::int64_t> shape;
  std::int64_t begin;  ///< In bytes, from the end of the header.
  std::int64_t end;
};

/// Throws Malformed unless the header's tensors fill exactly `data_bytes`.
std::map<std::string, StoredTensor> parse_safetensors_header(std::string_view header,
                                                             std::int64_t data_bytes);

/// Every error is a FileError.
class SafetensorsFile {
 public:
  /// Checks `header_checksum`, where given, before it parses anything.
  explicit SafetensorsFile(File file, std::optional<std::uint32_t> header_checksum = {});

  [[nodiscard]] const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  [[nodiscard]] const std::filesystem::path& path() const { return file_.path(); }
  /// A flat tensor on the CPU.
  [[nodiscard]] at::Tensor read(const StoredTensor& tensor, std::int64_t begin, std::int64_t count) const;
  [[nodiscard]] std::uint32_t checksum(const StoredTensor& tensor) const;

 private:
  File file_;
  std::int64_t data_start_ = 0;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace shardline
