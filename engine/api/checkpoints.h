// An engine's checkpoint calls, for both interfaces. All are collective.
#pragma once

#include <filesystem>

#include "engine/core.h"

namespace shardline {

/// A `refusal` on any rank, which says why it has no `extra`, fails the call on all.
void save(Core& core, const std::filesystem::path& folder, const std::string& extra,
          const std::string& refusal = {});
std::string load(Core& core, const std::filesystem::path& folder);
void export_weights(Core& core, const std::filesystem::path& file);

}  // namespace shardline
