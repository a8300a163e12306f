#pragma once

#include <ATen/record_function.h>

#include <atomic>
#include <mutex>

#include "engine/profile/recording.h"
#include "engine/world/job.h"

namespace shardline {

/// Marks spans with events on their lanes, and reads the events only when the profile ends.
class Timeline {
 public:
  struct Unnested {};

  /// A span, which also shows in torch.profiler and as an NVTX range.
  class Scope {
   public:
    Scope(Timeline& timeline, SpanKind kind, int bucket = -1, std::int64_t bytes = 0);
    /// For a span that ends in another callback, or on another thread. Those tools cannot show it.
    Scope(Timeline& timeline, SpanKind kind, Unnested /*tag*/);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    void begin(const Span& span);

    Timeline& timeline_;
    std::optional<at::RecordFunction> in_torch_;
    std::shared_ptr<Event> end_;
    Lane lane_ = Lane::compute;
  };

  Timeline(Job& job, Streams& streams) : job_(job), streams_(streams) {}

  /// Whether a profile, ours or torch's, would show a span.
  [[nodiscard]] bool is_watched() const { return recording_ || at::hasCallbacks(); }

  /// Throws Error if a profile is open already.
  void start();
  /// A step lasts from the end of the one before, so that nothing between them is lost.
  void end_step();
  /// Waits for all lanes. Keeps the whole steps that fitted in the limit.
  std::vector<Span> finish();
  void abandon();

 private:
  struct Entry {
    Span span;
    std::shared_ptr<Event> begin;
    std::shared_ptr<Event> end;
  };

  std::shared_ptr<Event> take_event();
  std::shared_ptr<Event> mark(Lane lane);
  void add(Entry entry);

  Job& job_;
  Streams& streams_;
  std::mutex mutex_;
  std::atomic<bool> recording_ = false;
  bool open_ = false;
  std::shared_ptr<Event> step_began_;
  std::vector<std::shared_ptr<Event>> spare_;
  std::vector<Entry> entries_;
  std::size_t in_whole_steps_ = 0;
};

}  // namespace shardline
