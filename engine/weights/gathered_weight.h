// Lets the gathers of a step go on under the next forward.
#pragma once

#include <shared_mutex>

#include "engine/dispatch/dispatch.h"
#include "engine/util/process_mark.h"

namespace shardline {

/// One engine's gathers, which may be under way. It outlives the engine, as the parameters do.
class PendingGathers {
 public:
  static constexpr int kAll = -1;

  /// The store that has launched them.
  class Owner {
   public:
    virtual ~Owner() = default;
    /// Orders the caller's stream after the gathers of one parameter, or of kAll.
    virtual void wait_for(int parameter) = 0;
    /// An operator of a forward is about to read a parameter.
    virtual void note_forward() = 0;
    /// Pointers were taken that nobody keeps.
    virtual void watch_pointers_again() = 0;
    /// Code that reads weights without operators is about to be made, as by a compiler or a graph capture.
    virtual void expect_unseen_code() = 0;
  };

  static std::shared_ptr<PendingGathers> make(Owner& owner);
  /// Calls tell() for every engine of the process.
  static void tell_all(c10::function_ref<void(Owner&)> news);
  /// Between true and false, this thread takes pointers only to write weights to a file. Calls may nest.
  static void set_saving(bool saving);
  /// For a read that no watcher sees.
  static void wait_everywhere() {
    tell_all([](Owner& each) { each.wait_for(kAll); });
  }
  /// Any thread may call it. It does nothing once the owner has gone, or in a forked child.
  void tell(c10::function_ref<void(Owner&)> news);
  void close();

 private:
  ProcessMark process_;
  /// Shared while the owner is told. A wait may run a signal handler, or need Python's lock from a thread
  /// that reads a weight too.
  std::shared_mutex mutex_;
  Owner* owner_ = nullptr;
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
  /// A tensor subclass may wrap the view, and the hook is off for the operators inside one.
  void before_view() override { before_raw_read(); }
  [[nodiscard]] bool was_pointed_to() const override { return pointed_to_; }

  /// Torch reports only one pointer. This starts the watch again, after one that is not kept.
  static void watch_again(const c10::Storage& storage);
  /// Whether an operator of a forward has ever read it.
  [[nodiscard]] bool was_read() const { return read_; }
  /// Autograd has a gradient for the parameter.
  void note_gradient() { has_had_gradient_ = true; }
  void next_step() { pointed_to_ = false; }
  /// How the memory of `parameter` might be read without a wait, as the rest of a sentence. Null if nothing
  /// suggests that.
  [[nodiscard]] const char* way_around(const at::Tensor& parameter) const;

 private:
  std::shared_ptr<PendingGathers> gathers_;
  int parameter_;
  std::atomic<bool> read_ = false;
  std::atomic<bool> has_had_gradient_ = false;
  std::atomic<bool> pointed_to_ = false;  ///< By an operator or a save, which keep no pointer.
  std::atomic<bool> address_known_ = false;
};

}  // namespace shardline
