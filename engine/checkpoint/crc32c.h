#pragma once

#include <cstdint>
#include <string_view>

namespace shardline {

/// CRC-32C of `bytes`, continuing from the checksum `so_far` of what came before them.
std::uint32_t crc32c(std::string_view bytes, std::uint32_t so_far = 0);

}  // namespace shardline
