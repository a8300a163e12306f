#include "engine/shard/encoding.h"

#include "engine/device/view.h"
#include "kernels/cpu/kernels.h"
#include "kernels/formats.h"

namespace shardline {
namespace {

struct Record {
  std::string_view name;
  std::int64_t elements;
  std::int64_t bytes;
};

constexpr std::array kRecords{
    Record{"none", 1, sizeof(float)}, Record{"first moment", kernels::kBlock, sizeof(kernels::MomentBlock)},
    Record{"second moment", kernels::kBlock, sizeof(kernels::MomentBlock)}, Record{"master", 1, 3}};

const Record& record_of(Encoding encoding) { return kRecords.at(static_cast<std::size_t>(encoding)); }

Run converted(Run run, std::int64_t from, std::int64_t to) {
  const std::int64_t first = run.begin / from;
  return {first * to, ((run.begin + run.count + from - 1) / from - first) * to};
}

}  // namespace

std::string_view name_of(Encoding encoding) { return record_of(encoding).name; }

std::optional<Encoding> encoding_named(std::string_view name) {
  const auto* found = std::ranges::find(kRecords, name, &Record::name);
  return found == kRecords.end() ? std::nullopt
                                 : std::optional(static_cast<Encoding>(found - kRecords.begin()));
}

std::int64_t record_size(Encoding encoding) { return record_of(encoding).elements; }

Run bytes_holding(Encoding encoding, Run elements) {
  return converted(elements, record_of(encoding).elements, record_of(encoding).bytes);
}

Run elements_held(Encoding encoding, Run bytes) {
  return converted(bytes, record_of(encoding).bytes, record_of(encoding).elements);
}

at::Tensor encoded(Encoding encoding, const at::Tensor& values) {
  const View bytes =
      View::allocate(c10::kCPU, DType::byte, bytes_holding(encoding, {0, values.numel()}).count);
  const View wide = View::allocate(c10::kCPU, DType::f32, elements_held(encoding, {0, bytes.count}).count);
  wide.part(0, values.numel()).tensor().copy_(values);
  std::fill(wide.get<float>() + values.numel(), wide.get<float>() + wide.count, 0.0F);
  if (encoding != Encoding::master) {
    kernels::cpu::pack_moment(encoding == Encoding::first_moment, wide.get<float>(),
                              bytes.get<kernels::MomentBlock>(), wide.count / kernels::kBlock);
    return bytes.tensor();
  }
  const float* from = wide.get<float>();
  std::byte* to = bytes.data;
  for (std::int64_t i = 0, count = wide.count; i < count; ++i) {
    const std::uint32_t high =
        (std::isnan(from[i]) ? 0x7fc00000 : kernels::bits_as<std::uint32_t>(from[i]) + 128) >> 8;
    std::memcpy(to + 3 * i, &high, 3);
  }
  return bytes.tensor();
}

at::Tensor decoded(Encoding encoding, const at::Tensor& bytes, Run elements) {
  const View own = View::of(bytes.cpu());
  const View wide = View::allocate(c10::kCPU, DType::f32, elements_held(encoding, {0, own.count}).count);
  if (encoding != Encoding::master) {
    kernels::cpu::unpack_moment(encoding == Encoding::first_moment, own.get<kernels::MomentBlock>(),
                                wide.get<float>(), wide.count / kernels::kBlock);
    return wide.part(elements.begin % kernels::kBlock, elements.count).tensor();
  }
  const auto* from = own.get<std::uint8_t>();
  auto* to = wide.get<std::uint32_t>();
  for (std::int64_t i = 0, count = wide.count; i < count; ++i, from += 3) {
    const std::uint32_t bits = from[0] << 8 | from[1] << 16 | static_cast<std::uint32_t>(from[2]) << 24;
    to[i] = bits + (from[0] == 0x80 ? 1 : 0);  // a tie rounds to its working weight, as in convert_master()
  }
  return wide.tensor();
}

}  // namespace shardline
