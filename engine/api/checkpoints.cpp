#include "engine/api/checkpoints.h"

#include "engine/checkpoint/checkpoint.h"
#include "engine/checkpoint/weights.h"
#include "engine/model/libtorch_sources.h"
#include "shardline/engine.h"

namespace shardline {

void save(Core& core, const std::filesystem::path& folder, const std::string& extra,
          const std::string& refusal) {
  core.at_rest("save()", [&](TrainingState& state) { save_checkpoint(state, folder, extra, refusal); });
}

std::string load(Core& core, const std::filesystem::path& folder) {
  std::string extra;
  core.at_rest("load()", [&](TrainingState& state) {
    extra = load_checkpoint(state, folder, [&] { core.begin_load(); });
    core.end_load(state);
  });
  return extra;
}

void export_weights(Core& core, const std::filesystem::path& file) {
  core.at_rest("export()", [&](TrainingState& state) { export_model(state, file); });
}

void Engine::save(const std::filesystem::path& folder, const std::string& extra) {
  shardline::save(*core_, folder, extra);
}
std::string Engine::load(const std::filesystem::path& folder) { return shardline::load(*core_, folder); }
void Engine::export_weights(const std::filesystem::path& file) { shardline::export_weights(*core_, file); }

void load_weights(torch::nn::Module& model, const std::filesystem::path& source) {
  read_weights(registry_of(model), source);
}

}  // namespace shardline
