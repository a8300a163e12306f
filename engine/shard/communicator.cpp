#include "engine/shard/communicator.h"

namespace shardline {

Communicator::Communicator(std::shared_ptr<Job> job, const Options& options, std::int64_t largest_bytes)
    : job_(std::move(job)),
      timeout_(options.timeout),
      serial_(options.overlap == Overlap::none),
      largest_bytes_(
          std::max(largest_bytes, job_->team.size() * kernels::kPack * kernels::size_of(DType::f64))),
      streams_(job_->backend->make_streams(job_->device, job_->team.watchdog())),
      kernels_(job_->backend->make_kernels(job_->device, job_->team.rank())),
      group_(job_->backend->make_group(job_->team, *kernels_,
                                       {job_->network, largest_bytes_, timeout_, options.reduce_in_fp32})),
      timeline_(*job_, *streams_),
      issued_(make_event()),
      broadcast_(make_event()) {}

Communicator::~Communicator() { streams_->drain(); }

void Communicator::enter(const char* call) {
  call_ = call;
  streams_->follow();
}

void Communicator::launch(SpanKind kind, int bucket, const View& operand, Event& done,
                          std::function<void()> work) {
  kernels_->require(name_of(kind), {&operand});
  job_->team.watchdog().launching(call_, timeout_);
  std::optional<Timeline::Scope> standing;
  if (serial_) standing.emplace(timeline_, SpanKind::wait);
  issued_->record(Lane::compute);
  // Compute may still be writing what the collective reads, or reading what it overwrites.
  issued_->block(Lane::comm);
  {
    const Timeline::Scope span(timeline_, kind, bucket,
                               operand.bytes() / job_->team.size() * (job_->team.size() - 1));
    streams_->enqueue(std::move(work));
  }
  done.record(Lane::comm);
  // This wait prevents no race. It is what overlap="none" asks for.
  if (serial_) done.block(Lane::compute);
}

void Communicator::reduce_scatter(int bucket, const View& whole, const Sum& sum, Event& done) {
  kernels_->require("reduce_scatter", {&sum.shard, &sum.partials});
  launch(SpanKind::reduce_scatter, bucket, whole, done,
         [this, whole, sum] { group_->reduce_scatter(whole, sum); });
}

void Communicator::all_gather(int bucket, const View& whole, Event& done) {
  launch(SpanKind::all_gather, bucket, whole, done, [this, whole] { group_->all_gather(whole); });
}

void Communicator::broadcast(const View& view) {
  if (job_->team.size() == 1 || view.count == 0) return;
  launch(SpanKind::broadcast, -1, view, *broadcast_,
         [this, view] { group_->broadcast(view.as(DType::byte)); });
  // The caller reads the result, or frees the memory.
  wait(*broadcast_);
}

void Communicator::wait(Event& done) {
  std::optional<Timeline::Scope> standing;
  if (!done.done()) standing.emplace(timeline_, SpanKind::wait);
  done.block(Lane::compute);
}

}  // namespace shardline
