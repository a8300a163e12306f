#pragma once

#include "engine/dispatch/dispatch.h"

namespace shardline {

/// What `p.grad` shows while the gradient is in the engine's buckets. Computing with it throws, so
/// that clip_grad_norm_ cannot silently do nothing. Dropping or zeroing it is how the engine hears
/// of zero_grad(), whoever calls it.
class Placeholder {
 public:
  enum class Fate : std::uint8_t { untouched, dropped, zeroed };

  /// `cell` is one element's worth of memory on the device. `refusal` is thrown at a use.
  Placeholder(at::Tensor parameter, const View& cell, std::string refusal);
  Placeholder(const Placeholder&) = delete;
  Placeholder& operator=(const Placeholder&) = delete;
  ~Placeholder() { take_back(); }

  void show();
  /// Leaves any real gradient where it is, and says what became of the placeholder since show().
  Fate take_back();
  [[nodiscard]] bool shown() const { return shown_; }

 private:
  struct Trap;

  at::Tensor parameter_;
  std::shared_ptr<Trap> trap_;
  c10::Storage storage_;
  at::Tensor tensor_;
  bool shown_ = false;
};

}  // namespace shardline
