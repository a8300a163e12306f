#include "engine/api/checkpoints.h"

#include "engine/checkpoint/background.h"
#include "engine/checkpoint/weights.h"
#include "engine/model/libtorch_sources.h"
#include "shardline/engine.h"

namespace shardline {

std::shared_ptr<BackgroundSave> save(Core& core, const std::filesystem::path& folder,
                                     const SaveRequest& request) {
  std::shared_ptr<BackgroundSave> saving;
  core.at_rest("save()", [&](TrainingState& state) {
    core.require_whole_step();
    save_checkpoint(state, folder, request);
    if (!request.wait) saving = state.background_save;
  });
  return saving;
}

UserState load(Core& core, const std::filesystem::path& folder,
               const std::vector<std::string>& module_state_keys) {
  UserState user;
  core.to_load("load()", [&](TrainingState& state) {
    user = load_checkpoint(state, folder, module_state_keys, [&] { core.begin_load(); });
    core.end_load(state);
  });
  return user;
}

void export_weights(Core& core, const std::filesystem::path& target, const UserState& user,
                    const ExportForm& form) {
  core.at_rest("export()", [&](TrainingState& state) { export_model(state, target, user, form); });
}

void PendingSave::wait() const {
  if (save_) save_->wait("wait()");
}

PendingSave Engine::save(const std::filesystem::path& folder, const std::string& extra,
                         const SaveOptions& options) {
  const UserState user{.extra = {extra, options.tensors}};
  return PendingSave(shardline::save(*core_, folder, {user, options.frozen, options.wait}));
}

std::string Engine::load(const std::filesystem::path& folder, std::map<std::string, at::Tensor>* tensors) {
  Payload extra = shardline::load(*core_, folder, {}).extra;
  if (tensors != nullptr) *tensors = std::move(extra.tensors);
  return extra.json;
}

void Engine::export_weights(const std::filesystem::path& file, const ExportOptions& options) {
  shardline::export_weights(*core_, file, {}, {.max_shard_bytes = options.max_shard_size});
}

IncompatibleKeys load_weights(torch::nn::Module& model, const std::filesystem::path& source,
                              const LoadWeightsOptions& options) {
  LoadedWeights loaded = read_weights(registry_of(model), source, {.strict = options.strict});
  return {std::move(loaded.missing_keys), std::move(loaded.unexpected_keys)};
}

}  // namespace shardline
