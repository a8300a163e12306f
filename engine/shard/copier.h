#pragma once

#include "engine/shard/device_context.h"

namespace shardline {

/// Copies between a mapper's memory and the device's own, on the upload and download lanes.
class Copier {
 public:
  Copier(DeviceContext& device, std::shared_ptr<Mapper> mapper)
      : device_(device), mapper_(std::move(mapper)), point_(device.streams->make_event(false)) {}

  [[nodiscard]] const std::shared_ptr<Mapper>& mapper() const { return mapper_; }

  /// Holds back `later` until all that `earlier` has been given is done.
  void order(Lane later, Lane earlier) {
    point_->record(earlier);
    point_->block(later);
  }

  /// `kind` is upload or download. `bucket` labels the span, and is negative for other memory.
  void copy(SpanKind kind, int bucket, const View& to, const View& from) {
    copy(kind, bucket, to.as(DType::byte), from.as(DType::byte), {{0, from.bytes()}});
  }

  /// The same for bytes, with a call for each of `runs`.
  void copy(SpanKind kind, int bucket, const View& to, const View& from,
            std::vector<kernels::Interval> runs) {
    std::int64_t bytes = 0;
    for (const auto& [begin, end] : runs) bytes += end - begin;
    const Timeline::Scope span(device_.timeline, kind, bucket, bytes);
    device_.streams->enqueue(lane_of(kind), [mapper = mapper_, to, from, runs = std::move(runs)] {
      for (const auto& [begin, end] : runs) {
        if (begin < end) mapper->copy(to.part(begin, end - begin), from.part(begin, end - begin));
      }
    });
  }

 private:
  DeviceContext& device_;
  std::shared_ptr<Mapper> mapper_;
  std::unique_ptr<Event> point_;
};

}  // namespace shardline
