#include "engine/shard/communicator.h"

namespace shardline {

Communicator::Communicator(const Job& job, Team team, DeviceContext& device, const Options& options,
                           std::int64_t largest_bytes, const std::optional<Team>& shards)
    : team_(std::move(team)),
      position_(shards.value_or(team_).rank()),
      device_(device),
      timeout_(options.timeout),
      serial_(options.overlap == Overlap::none),
      largest_bytes_(std::max(largest_bytes, team_.size() * kernels::kPack * kernels::size_of(DType::f64))),
      group_(
          job.backend->make_group(shards.value_or(team_), *device.kernels,
                                  {job.network_of(team_), largest_bytes_, timeout_, options.reduce_in_fp32})),
      issued_(make_event()),
      done_(make_event()) {}

Communicator::~Communicator() { drain(); }

Communicator::Entered::Entered(Communicator& comm, const char* call) : comm_(&comm), outer_(comm.call_) {
  comm.device_.streams->follow();
  comm.call_ = call;
}

Communicator::Entered::~Entered() {
  if (comm_ != nullptr) comm_->call_ = outer_;
}

const char* Communicator::call_name() const {
  const char* call = call_;
  return call != nullptr ? call : "ShardedEngine()";
}

void Communicator::enqueue(SpanKind kind, int bucket, std::int64_t bytes, Event& done,
                           std::function<void(Group&)> work) {
  team_.watchdog().launching(call_name(), timeout_);
  std::optional<Timeline::Scope> wait_span;
  if (serial_) wait_span.emplace(device_.timeline, SpanKind::wait);
  issued_->record(Lane::compute);
  // Compute may still be writing what the collective reads, or reading what it overwrites.
  issued_->block(Lane::comm);
  {
    const Timeline::Scope span(device_.timeline, kind, bucket, bytes);
    device_.streams->enqueue(Lane::comm, [this, work = std::move(work)] { work(*group_); });
  }
  done.record(Lane::comm);
  // This wait prevents no race. It is what overlap="none" asks for.
  if (serial_) done.block(Lane::compute);
}

void Communicator::launch(SpanKind kind, int bucket, const View& operand, Event& done,
                          std::function<void(Group&)> work) {
  device_.kernels->require(name_of(kind), {&operand});
  enqueue(kind, bucket, operand.bytes() / team_.size() * (team_.size() - 1), done, std::move(work));
}

void Communicator::reduce_scatter(int bucket, const View& whole, const Sum& sum, Event& done) {
  device_.kernels->require("reduce_scatter", {&sum.shard, &sum.tiles, &sum.norms});
  launch(SpanKind::reduce_scatter, bucket, whole, done,
         [whole, sum](Group& group) { group.reduce_scatter(whole, sum); });
}

void Communicator::reduce_alone(int bucket, const View& whole, const Sum& sum, Event& done) {
  enqueue(SpanKind::reduce_scatter, bucket, 0, done, [this, whole, sum](Group& /*group*/) {
    device_.kernels->accumulate(sum, {.count = 1, .own = whole, .scale = static_cast<double>(team_.size())});
  });
}

void Communicator::all_gather(int bucket, const View& whole, Event& done) {
  launch(SpanKind::all_gather, bucket, whole, done, [whole](Group& group) { group.all_gather(whole); });
}

void Communicator::fence() {
  if (team_.size() == 1) return;
  if (!fence_.defined()) fence_ = device_.kernels->zeros(DType::f64, 1);
  // An all-reduce ends on no rank before all have begun it.
  launch(SpanKind::fence, -1, fence_, *done_, [this](Group& group) { group.all_reduce(fence_, 0); });
  wait(*done_);
}

void Communicator::broadcast(const View& view) {
  if (team_.size() == 1 || view.count == 0) return;
  launch(SpanKind::broadcast, -1, view, *done_,
         [view](Group& group) { group.broadcast(view.as(DType::byte)); });
  // The caller reads the result, or frees the memory.
  wait(*done_);
}

void Communicator::all_to_all(std::vector<Transfer> sends, std::vector<Transfer> receives) {
  const auto take_own = [&](std::vector<Transfer>& transfers) {
    std::vector<at::Tensor> own;
    std::erase_if(transfers, [&](const Transfer& transfer) {
      device_.kernels->require("all_to_all", {&transfer.bytes});
      if (transfer.peer == position_) own.push_back(transfer.bytes.as(DType::byte).tensor());
      return transfer.peer == position_ || transfer.bytes.count == 0;
    });
    return own;
  };
  const std::vector<at::Tensor> from = take_own(sends);
  const std::vector<at::Tensor> to = take_own(receives);
  for (std::size_t i = 0; i < to.size(); ++i) to[i].copy_(from.at(i));
  if (team_.size() == 1) return;
  std::int64_t bytes = 0;
  for (const Transfer& send : sends) bytes += send.bytes.bytes();
  enqueue(SpanKind::all_to_all, -1, bytes, *done_,
          [sends, receives](Group& group) { group.all_to_all(sends, receives); });
  // The caller reads what has arrived, and frees what was sent.
  wait(*done_);
}

void Communicator::connect_pairs() {
  const View bytes = device_.kernels->zeros(DType::f64, 2 * team_.size());
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (int peer = 0; peer < team_.size(); ++peer) {
    sends.push_back({peer, bytes.part(peer, 1)});
    receives.push_back({peer, bytes.part(team_.size() + peer, 1)});
  }
  all_to_all(std::move(sends), std::move(receives));
}

void Communicator::wait(Event& done) {
  std::optional<Timeline::Scope> wait_span;
  if (device_.timeline.is_watched() && !done.done()) wait_span.emplace(device_.timeline, SpanKind::wait);
  done.block(Lane::compute);
}

void Communicator::reserve(std::int64_t bytes) {
  drain();
  largest_bytes_ = std::max(largest_bytes_, bytes);
  group_->reserve(largest_bytes_);
}

}  // namespace shardline
