// Written here because no checksum library's headers reach a pip build.
#include "engine/checkpoint/crc32c.h"

#include <array>
#include <cstring>

namespace shardline {
namespace {

constexpr auto kTable = [] {
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
    std::uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82f63b78 : 0);
    table[byte] = crc;
  }
  return table;
}();

#ifdef __x86_64__
/// Consumes the whole words of `bytes`.
__attribute__((target("sse4.2"))) std::uint32_t by_words(std::string_view& bytes, std::uint32_t start) {
  std::uint64_t crc = start;
  const std::size_t whole = bytes.size() / 8 * 8;
  const char* data = bytes.data();
  for (std::size_t at = 0; at < whole; at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, data + at, sizeof word);
    crc = __builtin_ia32_crc32di(crc, word);
  }
  bytes.remove_prefix(whole);
  return static_cast<std::uint32_t>(crc);
}
#endif

}  // namespace

std::uint32_t crc32c(std::string_view bytes, std::uint32_t so_far) {
  std::uint32_t crc = ~so_far;
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) crc = by_words(bytes, crc);
#endif
  for (const unsigned char byte : bytes) crc = (crc >> 8) ^ kTable[(crc ^ byte) & 0xff];
  return ~crc;
}

}  // namespace shardline
