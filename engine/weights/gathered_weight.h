// Lets the gathers of a step go on under the next forward.
#pragma once

#include <mutex>

#include "engine/dispatch/dispatch.h"
#include "engine/util/process_mark.h"

namespace shardline {

/// One engine's gathers, which may be under way. It outlives the engine, as the parameters do.
class PendingGathers {
 public:
  static constexpr int kAll = -1;

  /// `wait` orders the caller's stream after the gathers of one parameter, or of kAll.
  static std::shared_ptr<PendingGathers> make(std::function<void(int parameter)> wait);
  /// For a read that no watcher sees. Covers every engine of the process.
  static void wait_everywhere();

  void set_under_way(bool under_way) { under_way_ = under_way; }
  /// Any thread may call it.
  void wait(int parameter);
  /// For an engine that ends.
  void close();

 private:
  std::atomic<bool> under_way_ = false;
  ProcessMark process_;
  std::mutex mutex_;
  std::function<void(int)> wait_;
};

/// Makes each use of one parameter wait for its gathers, and looks for signs of uses that it cannot see.
class GatheredWeight final : public Watcher {
 public:
  GatheredWeight(std::shared_ptr<PendingGathers> gathers, int parameter)
      : gathers_(std::move(gathers)), parameter_(parameter) {}

  [[nodiscard]] bool sees_views() const override { return false; }
  std::shared_ptr<void> before_use(const Use& use) override;
  void before_pointer() override;
  void before_raw_read() override;
  [[nodiscard]] bool was_pointed_to() const override { return pointed_to_; }

  /// Autograd has a gradient for the parameter.
  void note_gradient() { read_unseen_ = !read_; }
  /// Forgets the uses so far, but not the pointers that they may have kept.
  void next_step() { read_ = pointed_to_ = false; }
  /// How the memory of `parameter` might be read without a wait, as the rest of a sentence. Null if nothing
  /// suggests that.
  [[nodiscard]] const char* way_around(const at::Tensor& parameter) const;

 private:
  std::shared_ptr<PendingGathers> gathers_;
  int parameter_;
  std::atomic<bool> read_ = false;         ///< By an operator of a forward.
  std::atomic<bool> read_unseen_ = false;  ///< It last got a gradient without that.
  std::atomic<bool> pointed_to_ = false;   ///< By an operator, which keeps no pointer.
  std::atomic<bool> address_known_ = false;
};

}  // namespace shardline
