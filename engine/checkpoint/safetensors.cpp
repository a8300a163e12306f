#include "engine/checkpoint/safetensors.h"

#include <ATen/ops/empty.h>

#include <bit>
#include <numeric>

#include "engine/checkpoint/crc32c.h"
#include "engine/checkpoint/json.h"
#include "engine/dispatch/dispatch.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

using Type = c10::ScalarType;
constexpr auto kDtypes = std::to_array<std::pair<Type, std::string_view>>({
    {Type::Float, "F32"},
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
    {Type::Float8_e5m2, "F8_E5M2"},
    {Type::Float8_e4m3fnuz, "F8_E4M3FNUZ"},
    {Type::Float8_e5m2fnuz, "F8_E5M2FNUZ"},
    {Type::Float8_e8m0fnu, "F8_E8M0"},
    // An element of torch's holds two values, which a header counts in the last dimension.
    {Type::Float4_e2m1fn_x2, "F4"},
});

constexpr std::int64_t kLengthBytes = 8;
constexpr std::int64_t kChunkBytes = 512 << 10;
constexpr const char* kMetadataKey = "__metadata__";

std::int64_t size_of(Type dtype) { return static_cast<std::int64_t>(c10::elementSize(dtype)); }

StoredTensor stored_tensor_from(const std::string& name, const json& entry, std::int64_t data_start) {
  const auto offset = [&](int end) {
    return data_start + integer_in(array_of(entry.at("data_offsets")).at(end), 0, INT64_MAX / 2);
  };
  const auto format = entry.at("dtype").get<std::string>();
  StoredTensor tensor{shortened(format, 40), dtype_named(format), shape_from(entry.at("shape")), offset(0),
                      offset(1)};
  if (tensor.dtype == Type::Float4_e2m1fn_x2) {
    if (tensor.shape.empty() || tensor.shape.back() % 2 != 0) {
      tensor.dtype = Type::Undefined;
    } else {
      tensor.shape.back() /= 2;
    }
  }
  const std::int64_t bytes = tensor.end - tensor.begin;
  if (tensor.dtype == Type::Undefined ? bytes < 0 : bytes != byte_count(tensor.dtype, tensor.shape)) {
    throw Malformed(text("the bytes of {} do not fit its shape", shortened(name)));
  }
  return tensor;
}

SafetensorsHeader parse_header(std::string_view source, std::int64_t file_size) {
  const json root = parse_json(source);
  SafetensorsHeader header{{}, {}, kLengthBytes + std::ssize(source)};
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
  for (const auto& [name, entry] : object_of(root).items()) {
    if (name != kMetadataKey) {
      const StoredTensor& tensor = header.tensors[name] = stored_tensor_from(name, entry, header.bytes);
      ranges.emplace_back(tensor.begin, tensor.end);
      continue;
    }
    for (const auto& [key, value] : entry.items()) {
      if (value.is_string()) value.get_to(header.metadata[key]);
    }
  }
  std::ranges::sort(ranges);
  std::int64_t filled = header.bytes;
  for (const auto& [begin, end] : ranges) {
    if (begin != std::exchange(filled, end)) throw Malformed("its tensors overlap or leave a gap");
  }
  if (filled != file_size) {
    throw Malformed(text("it holds {} bytes of tensors, and its header lists {}", file_size - header.bytes,
                         filled - header.bytes));
  }
  return header;
}

/// Names the files that are most often taken for a safetensors file.
void refuse_lookalike(const File& file) {
  const std::string start = file.read(0, std::min<std::int64_t>(file.size(), 32));
  if (start.starts_with("version https://git-lfs")) {
    throw FileError(file.path(), "is a Git LFS pointer, not the file itself. Run: git lfs pull");
  }
  if (start.starts_with("PK\3\4") || start.starts_with("\x80\2\x8a\n")) {
    throw FileError(file.path(),
                    "looks like a file from torch.save, which shardline does not read. Load it with torch, "
                    "or convert it to safetensors.");
  }
}

}  // namespace

std::string_view dtype_name(Type dtype) {
  const auto* const found = std::ranges::find(kDtypes, dtype, [](const auto& entry) { return entry.first; });
  return found == kDtypes.end() ? "" : found->second;
}

Type dtype_named(std::string_view name) {
  const auto* const found = std::ranges::find(kDtypes, name, [](const auto& entry) { return entry.second; });
  return found == kDtypes.end() ? Type::Undefined : found->first;
}

std::int64_t byte_count(Type dtype, const std::vector<std::int64_t>& shape) {
  return element_count(shape) * size_of(dtype);
}

void for_each_chunk(Type dtype, std::int64_t begin, std::int64_t end,
                    const std::function<void(std::int64_t, std::int64_t)>& visit) {
  const std::int64_t chunk = kChunkBytes / size_of(dtype);
  for (std::int64_t at = begin; at < end; at += chunk) visit(at, std::min(chunk, end - at));
}

Producer producer_of(std::function<at::Tensor()> get, std::vector<std::int64_t> dim_order) {
  return [get = std::move(get), dim_order = std::move(dim_order), flat = at::Tensor()](
             std::int64_t at, std::int64_t count) mutable {
    if (at == 0) flat = flattened(addressable(get()), dim_order);
    at::Tensor part = flat.narrow(0, at, count);
    if (at + count == flat.numel()) flat.reset();
    return part;
  };
}

std::vector<std::int64_t> row_major(std::size_t dimensions) {
  std::vector<std::int64_t> dim_order(dimensions);
  std::iota(dim_order.begin(), dim_order.end(), 0);
  return dim_order;
}

void OutgoingTensor::stream(const std::function<void(std::string_view)>& take) const {
  for_each_chunk(dtype, 0, element_count(shape), [&](std::int64_t at, std::int64_t count) {
    const at::Tensor values =
        produce(at, count).to(c10::kCPU, dtype).resolve_conj().resolve_neg().contiguous();
    take({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
  });
}

std::uint32_t write_safetensors(File& file, std::vector<OutgoingTensor>& tensors, Metadata metadata) {
  // Wide dtypes first keeps every tensor aligned, which readers that map the file rely on.
  std::vector<OutgoingTensor*> sequence;
  for (OutgoingTensor& tensor : tensors) sequence.push_back(&tensor);
  std::ranges::stable_sort(sequence, std::greater(),
                           [](const OutgoingTensor* tensor) { return size_of(tensor->dtype); });
  metadata["format"] = "pt";
  json header = {{kMetadataKey, metadata}};
  std::int64_t offset = 0;
  for (const OutgoingTensor* tensor : sequence) {
    std::vector<std::int64_t> shape = tensor->shape;
    const bool packed = tensor->dtype == Type::Float4_e2m1fn_x2;
    if (dtype_name(tensor->dtype).empty() || (packed && shape.empty())) {
      throw FileError(file.path(), text("cannot hold {}: safetensors has no dtype {}.", tensor->name,
                                        c10::toString(tensor->dtype)));
    }
    if (header.contains(tensor->name)) {
      throw FileError(file.path(), text("cannot hold {}: the name is taken. Rename it.", tensor->name));
    }
    if (packed) shape.back() *= 2;
    const std::int64_t end = offset + byte_count(tensor->dtype, tensor->shape);
    header[tensor->name] = {
        {"dtype", dtype_name(tensor->dtype)}, {"shape", shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string head = header.dump();
  head.resize((head.size() + 7) / 8 * 8, ' ');
  if (std::ssize(head) > kLargestJson) {
    throw FileError(file.path(), "would have a header over the limit. Use larger buckets.");
  }
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::int64_t{std::ssize(head)});
  file.append(std::string(length.begin(), length.end()) + head);

  for (OutgoingTensor* tensor : sequence) {
    tensor->stream([&](std::string_view bytes) {
      tensor->checksum = crc32c(bytes, tensor->checksum);
      file.append(bytes);
    });
  }
  return crc32c(head);
}

SafetensorsHeader SafetensorsHeader::read(const File& file, std::optional<std::uint32_t> checksum) {
  std::int64_t length = 0;
  file.read(0, &length, kLengthBytes);
  try {
    if (length < 0 || length > std::min(kLargestJson, file.size() - kLengthBytes)) {
      refuse_lookalike(file);
      throw Malformed(
          text("its header is longer than the file, or than the limit of {} MiB", kLargestJson >> 20));
    }
    const std::string source = file.read(kLengthBytes, length);
    if (checksum && crc32c(source) != *checksum) throw Malformed("its header's checksum does not match");
    return strictly([&] { return parse_header(source, file.size()); });
  } catch (const Malformed& error) {
    throw FileError(file.path(),
                    text("is damaged{}: {}.", checksum ? "" : ", or no safetensors file", error.what()));
  }
}

at::Tensor StoredTensor::read(const File& file, std::int64_t first, std::int64_t count) const {
  if (dtype == Type::Undefined) throw FileError(file.path(), text("has the unknown dtype {}.", dtype_name));
  const at::Tensor values = at::empty({count}, at::TensorOptions(dtype).device(c10::kCPU));
  file.read(begin + first * size_of(dtype), values.data_ptr(), count * size_of(dtype));
  return values;
}

std::uint32_t StoredTensor::checksum(const File& file) const {
  std::uint32_t crc = 0;
  for_each_chunk(Type::Byte, begin, end,
                 [&](std::int64_t at, std::int64_t count) { crc = crc32c(file.read(at, count), crc); });
  return crc;
}

}  // namespace shardline
