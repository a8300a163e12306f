// Starts and ends a profile.
#include "engine/core.h"
#include "engine/util/text.h"

namespace shardline {

void Core::start_profile() {
  require_usable("profile()");
  device_.streams->follow();
  device_.timeline.start();
  profile_key_ = text("profile of engine {} from step {}", id_, steps_);
}

Profile Core::finish_profile() {
  constexpr double kPatience = 3;
  auto recording = std::make_shared<Recording>();
  recording->rank = team_.rank();
  for (const auto& spans :
       team_.watchdog().share(profile_key_, to_wire(device_.timeline.finish()), kPatience)) {
    recording->ranks.push_back(spans ? from_wire<std::vector<Span>>(*spans) : std::vector<Span>());
  }
  for (int b = 0; b < table_.plan().bucket_count(); ++b) {
    recording->buckets.push_back({table_.names_in(b), table_.plan().bucket(b).bytes()});
  }
  recording->options = options_;
  recording->options.bucket_bytes = table_.plan().bucket_bytes();
  recording->memory = memory();
  recording->device = job_->device.str();
  recording->transport = comm_.transport();
  return Profile(std::move(recording));
}

}  // namespace shardline
