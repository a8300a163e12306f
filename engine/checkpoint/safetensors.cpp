#include "engine/checkpoint/safetensors.h"

#include <ATen/ops/empty.h>

#include <bit>

#include "engine/checkpoint/crc32c.h"
#include "engine/checkpoint/json.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

using Type = c10::ScalarType;
constexpr std::array<std::pair<Type, std::string_view>, 16> kDtypes{{{Type::Float, "F32"},
                                                                     {Type::Double, "F64"},
                                                                     {Type::BFloat16, "BF16"},
                                                                     {Type::Half, "F16"},
                                                                     {Type::Long, "I64"},
                                                                     {Type::Int, "I32"},
                                                                     {Type::Short, "I16"},
                                                                     {Type::Char, "I8"},
                                                                     {Type::Byte, "U8"},
                                                                     {Type::Bool, "BOOL"},
                                                                     {Type::UInt16, "U16"},
                                                                     {Type::UInt32, "U32"},
                                                                     {Type::UInt64, "U64"},
                                                                     {Type::ComplexFloat, "C64"},
                                                                     {Type::Float8_e4m3fn, "F8_E4M3"},
                                                                     {Type::Float8_e5m2, "F8_E5M2"}}};

constexpr std::int64_t kLengthBytes = 8;

std::int64_t size_of(Type dtype) { return static_cast<std::int64_t>(c10::elementSize(dtype)); }

}  // namespace

std::string_view dtype_name(Type dtype) {
  const auto* const found = std::ranges::find(kDtypes, dtype, [](const auto& entry) { return entry.first; });
  return found == kDtypes.end() ? "" : found->second;
}

Type dtype_named(const std::string& name) {
  const auto* const found = std::ranges::find(kDtypes, name, [](const auto& entry) { return entry.second; });
  if (found == kDtypes.end()) throw Malformed(text("the dtype '{}' is unknown", name.substr(0, 40)));
  return found->first;
}

std::uint32_t write_safetensors(File& file, std::vector<OutgoingTensor>& tensors) {
  // Wide types first keeps every tensor aligned, which readers that map the file rely on.
  std::vector<OutgoingTensor*> order;
  for (OutgoingTensor& tensor : tensors) order.push_back(&tensor);
  std::ranges::stable_sort(order, std::greater(),
                           [](const OutgoingTensor* tensor) { return size_of(tensor->dtype); });
  json header = {{"__metadata__", {{"format", "pt"}}}};
  std::int64_t offset = 0;
  for (const OutgoingTensor* tensor : order) {
    if (dtype_name(tensor->dtype).empty()) {
      throw FileError(file.path(), text("cannot hold {}: safetensors has no dtype {}.", tensor->name,
                                        c10::toString(tensor->dtype)));
    }
    const std::int64_t end = offset + element_count(tensor->shape) * size_of(tensor->dtype);
    header[tensor->name] = {
        {"dtype", dtype_name(tensor->dtype)}, {"shape", tensor->shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string head = header.dump();
  head.resize((head.size() + 7) / 8 * 8, ' ');
  if (std::ssize(head) > kLargestJson) {
    throw FileError(file.path(), "would have a header over the limit. Use larger buckets.");
  }
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::int64_t{std::ssize(head)});
  file.append(std::string(length.begin(), length.end()) + head);

  for (OutgoingTensor* tensor : order) {
    const std::int64_t count = element_count(tensor->shape);
    const std::int64_t chunk = kChunkBytes / size_of(tensor->dtype);
    for (std::int64_t at = 0; at < count; at += chunk) {
      const at::Tensor values =
          tensor->produce(at, std::min(chunk, count - at)).to(c10::kCPU, tensor->dtype).contiguous();
      const std::string_view bytes(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
      tensor->checksum = crc32c(bytes, tensor->checksum);
      file.append(bytes);
    }
  }
  return crc32c(head);
}

std::map<std::string, StoredTensor> parse_safetensors_header(std::string_view header,
                                                             std::int64_t data_bytes) {
  return strictly([&] {
    const json root = parse_json(header);
    std::map<std::string, StoredTensor> tensors;
    std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
    for (const auto& [name, entry] : object_of(root).items()) {
      if (name == "__metadata__") continue;
      const json& offsets = array_of(entry.at("data_offsets"));
      const StoredTensor tensor{dtype_named(entry.at("dtype").get<std::string>()),
                                shape_from(entry.at("shape")), integer_in(offsets.at(0), 0, INT64_MAX),
                                integer_in(offsets.at(1), 0, INT64_MAX)};
      if (tensor.end - tensor.begin != element_count(tensor.shape) * size_of(tensor.dtype)) {
        throw Malformed(text("the bytes of {} do not fit its shape", name.substr(0, 200)));
      }
      ranges.emplace_back(tensor.begin, tensor.end);
      tensors.emplace(name, tensor);
    }
    std::ranges::sort(ranges);
    std::int64_t filled = 0;
    for (const auto& [begin, end] : ranges) {
      if (begin != std::exchange(filled, end)) throw Malformed("its tensors overlap or leave a gap");
    }
    if (filled != data_bytes) {
      throw Malformed(text("it holds {} bytes of tensors, and its header lists {}", data_bytes, filled));
    }
    return tensors;
  });
}

SafetensorsFile::SafetensorsFile(File file, std::optional<std::uint32_t> header_checksum)
    : file_(std::move(file)) {
  std::int64_t length = 0;
  file_.read(0, &length, kLengthBytes);
  try {
    if (length < 0 || length > std::min(kLargestJson, file_.size() - kLengthBytes)) {
      throw Malformed(
          text("its header is longer than the file, or than the limit of {} MiB", kLargestJson >> 20));
    }
    const std::string header = file_.read(kLengthBytes, length);
    if (header_checksum && crc32c(header) != *header_checksum) {
      throw Malformed("its header's checksum does not match");
    }
    data_start_ = kLengthBytes + length;
    tensors_ = parse_safetensors_header(header, file_.size() - data_start_);
  } catch (const Malformed& error) {
    throw FileError(
        path(), text("is damaged{}: {}.", header_checksum ? "" : ", or no safetensors file", error.what()));
  }
}

at::Tensor SafetensorsFile::read(const StoredTensor& tensor, std::int64_t begin, std::int64_t count) const {
  const at::Tensor values = at::empty({count}, tensor.dtype);
  file_.read(data_start_ + tensor.begin + begin * size_of(tensor.dtype), values.data_ptr(),
             count * size_of(tensor.dtype));
  return values;
}

std::uint32_t SafetensorsFile::checksum(const StoredTensor& tensor) const {
  std::uint32_t crc = 0;
  for (std::int64_t at = tensor.begin; at < tensor.end; at += kChunkBytes) {
    crc = crc32c(file_.read(data_start_ + at, std::min(kChunkBytes, tensor.end - at)), crc);
  }
  return crc;
}

}  // namespace shardline
