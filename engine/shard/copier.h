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
    const Timeline::Scope span(device_.timeline, kind, bucket, from.bytes());
    device_.streams->enqueue(lane_of(kind), [mapper = mapper_, to, from] { mapper->copy(to, from); });
  }

 private:
  DeviceContext& device_;
  std::shared_ptr<Mapper> mapper_;
  std::unique_ptr<Event> point_;
};

}  // namespace shardline
