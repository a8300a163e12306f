// An engine's checkpoint calls, for both interfaces. All are collective.
#pragma once

#include "engine/checkpoint/checkpoint.h"
#include "engine/core.h"

namespace shardline {

/// Returns null unless it writes in the background.
std::shared_ptr<BackgroundSave> save(Core& core, const std::filesystem::path& folder,
                                     const SaveRequest& request);
UserState load(Core& core, const std::filesystem::path& folder,
               const std::vector<std::string>& module_state_keys);
void export_weights(Core& core, const std::filesystem::path& target, const UserState& user,
                    const ExportForm& form);

}  // namespace shardline
