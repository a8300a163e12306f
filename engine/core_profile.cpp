// Starts and ends a profile.
#include "engine/core.h"
#include "engine/util/text.h"

namespace shardline {

void Core::start_profile() {
  require_usable("profile()");
  partition_.device.streams->follow();
  partition_.device.timeline.start();
  profile_key_ = text("profile of engine {} from step {}", partition_.id, optimizers_.steps());
}

Profile Core::finish_profile() {
  constexpr double kPatience = 3;
  auto recording = std::make_shared<Recording>();
  recording->rank = partition_.team.rank();
  for (const auto& spans : partition_.team.watchdog().share(
           profile_key_, to_wire(partition_.device.timeline.finish()), kPatience)) {
    recording->ranks.push_back(spans ? from_wire<std::vector<Span>>(*spans) : std::vector<Span>());
  }
  for (int b = 0; b < partition_.table.plan().bucket_count(); ++b) {
    recording->buckets.push_back({partition_.table.names_in(b), partition_.table.plan().bucket(b).bytes()});
  }
  recording->options = options_;
  recording->options.bucket_bytes = partition_.table.plan().bucket_bytes();
  recording->memory = memory();
  recording->device = job_->device.str();
  recording->transport = partition_.comm.transport();
  recording->reason_to_wait = weights_.store().reason_to_wait();
  return Profile(std::move(recording));
}

}  // namespace shardline
