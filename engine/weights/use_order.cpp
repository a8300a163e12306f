#include "engine/weights/use_order.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace shardline {
namespace {

constexpr std::size_t kNever = SIZE_MAX;
/// An evaluation takes no steps, and must not pile up uses.
constexpr std::size_t kMostUses = 1 << 16;

}  // namespace

std::size_t UseOrder::find(int before, int block) const {
  const auto found = places_.find({before, block});
  if (found == places_.end()) return kNever;
  const auto place = std::ranges::lower_bound(found->second, next_);
  return place != found->second.end() ? *place : expected_.size() + found->second.front();
}

bool UseOrder::use(int block) {
  if (block == last_) return false;
  if (seen_.size() == kMostUses || (takes_no_steps_ && !seen_.empty() && block == seen_.front())) next_step();
  // The block before it tells a forward from a backward, also after a step has left the prediction.
  std::size_t place = find(std::exchange(last_, block), block);
  if (place == kNever) place = find(kAny, block);
  if (place != kNever) next_ = place % expected_.size() + 1;
  seen_.push_back(block);
  return true;
}

void UseOrder::next_step() {
  next_ = 0;
  last_ = kNone;
  steps_ += seen_.empty() ? 0 : 1;
  if (seen_.empty() || seen_ == expected_) return seen_.clear();
  expected_ = std::exchange(seen_, {});
  places_.clear();
  for (std::size_t place = 0; place < expected_.size(); ++place) {
    places_[{place > 0 ? expected_[place - 1] : kNone, expected_[place]}].push_back(place);
    places_[{kAny, expected_[place]}].push_back(place);
  }
}

std::size_t UseOrder::distance(int block) const { return find(kAny, block) - next_; }

}  // namespace shardline
