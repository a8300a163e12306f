// Written here because no checksum library's headers reach a pip build.
#include "engine/checkpoint/crc32c.h"

#include <sys/auxv.h>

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

#if defined(__x86_64__)
#define SHARDLINE_CRC_TARGET "sse4.2"
bool has_instruction() { return __builtin_cpu_supports("sse4.2"); }

__attribute__((target(SHARDLINE_CRC_TARGET))) std::uint64_t add_word(std::uint64_t crc, std::uint64_t word) {
  return __builtin_ia32_crc32di(crc, word);
}
#elif defined(__aarch64__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#ifdef __clang__
#define SHARDLINE_CRC_TARGET "crc"
#else
#define SHARDLINE_CRC_TARGET "+crc"
#endif
bool has_instruction() { return (::getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }

__attribute__((target(SHARDLINE_CRC_TARGET))) std::uint64_t add_word(std::uint64_t crc, std::uint64_t word) {
  // Older versions of Clang declare the intrinsic only if the whole file is compiled for this extension.
  asm("crc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
  return crc;
}
#endif

#ifdef SHARDLINE_CRC_TARGET
/// Consumes the whole words of `bytes`.
__attribute__((target(SHARDLINE_CRC_TARGET))) std::uint32_t by_words(std::string_view& bytes,
                                                                     std::uint32_t start) {
  std::uint64_t crc = start;
  const std::size_t whole = bytes.size() / 8 * 8;
  const char* data = bytes.data();
  for (std::size_t at = 0; at < whole; at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, data + at, sizeof word);
    crc = add_word(crc, word);
  }
  bytes.remove_prefix(whole);
  return static_cast<std::uint32_t>(crc);
}
#endif

}  // namespace

std::uint32_t crc32c(std::string_view bytes, std::uint32_t so_far) {
  std::uint32_t crc = ~so_far;
#ifdef SHARDLINE_CRC_TARGET
  if (has_instruction()) crc = by_words(bytes, crc);
#endif
  for (const unsigned char byte : bytes) crc = (crc >> 8) ^ kTable[(crc ^ byte) & 0xff];
  return ~crc;
}

}  // namespace shardline
