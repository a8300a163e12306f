#include "engine/shard/offloader.h"

namespace shardline {

Offloader::Offloader(const Job& job, const Options& options, DeviceContext& device, Communicator& comm)
    : offloads_(offloaded_of(options.stage, options.offload, !job.backend->can_offload())),
      job_(job),
      device_(device),
      comm_(comm) {
  if (offloads_.optimizer) start();
}

void Offloader::offload_parameters() {
  offloads_.parameters = true;
  if (!copier_) start();
}

void Offloader::start() {
  copier_.emplace(device_, job_.backend->make_mapper(job_.device, true));
  for (Buffer& buffer : buffers_) {
    buffer.ready = comm_.make_event();
    buffer.stored = comm_.make_event();
  }
}

View Offloader::allocate(DType dtype, std::int64_t count) const {
  return copier_.value().mapper()->allocate(count * kernels::size_of(dtype)).as(dtype);
}

void Offloader::reserve(const ParameterTable& table) {
  outgrown_.clear();
  std::int64_t bytes = 0;
  for (int b = 0; b < table.plan().bucket_count(); ++b) {
    const std::int64_t needed = staging_bytes(table.plan(), b, offloads_);
    largest_bytes_ = std::max(largest_bytes_, needed);
    if (table.trainable(b)) bytes = std::max(bytes, needed);
  }
  for (Buffer& buffer : buffers_) {
    if (buffer.memory.count < bytes) buffer.memory = device_.kernels->allocate(DType::byte, bytes);
  }
}

Offloader::Batch Offloader::prefetch(int bucket, std::vector<Operand> operands) {
  Batch batch{{}, std::move(operands), bucket};
  for (const Operand& operand : batch.operands) batch.views.push_back(operand.home);
  if (std::ranges::none_of(batch.views, &View::offloaded)) return batch;
  Buffer& buffer = buffers_.at(batch.buffer.emplace(turn_++ % buffers_.size()));
  const auto aligned = [](const View& view) {
    return (view.bytes() + kStagingAlignment - 1) / kStagingAlignment * kStagingAlignment;
  };
  std::int64_t needed = 0;
  for (const View& view : batch.views) needed += view.offloaded ? aligned(view) : 0;
  if (buffer.memory.count < needed)
    outgrown_.push_back(std::exchange(buffer.memory, device_.kernels->allocate(DType::byte, largest_bytes_)));
  // A batch that reads nothing stays off the upload lane, where its waits would hold up fetches of weights.
  batch.uploads = std::ranges::any_of(batch.operands,
                                      [](const Operand& each) { return each.home.offloaded && each.read; });
  if (batch.uploads) {
    // Compute may still be writing the shards where they are.
    copier_.value().order(Lane::upload, Lane::compute);
    for (Buffer& each : buffers_) {
      // The buffer's last batch must have left it, and this bucket's last batch must have reached home.
      if (&each == &buffer || each.bucket == bucket) each.stored->block(Lane::upload);
    }
  }
  buffer.bucket = bucket;
  std::int64_t offset = 0;
  for (std::size_t i = 0; i < batch.views.size(); ++i) {
    const View& home = batch.operands[i].home;
    if (!home.offloaded) continue;
    batch.views[i] = buffer.memory.part(offset, home.bytes()).as(home.dtype);
    offset += aligned(home);
    if (batch.operands[i].read) copier_.value().copy(SpanKind::upload, bucket, batch.views[i], home);
  }
  if (batch.uploads) buffer.ready->record(Lane::upload);
  return batch;
}

void Offloader::acquire(const Batch& batch, Lane lane) {
  if (!batch.buffer) return;
  const Buffer& buffer = buffers_.at(*batch.buffer);
  Event& ready = batch.uploads ? *buffer.ready : *buffer.stored;
  lane == Lane::compute ? comm_.wait(ready) : ready.block(lane);
}

void Offloader::release(const Batch& batch, Lane lane) {
  if (!batch.buffer) return;
  // The kernel writes what is downloaded, and reads what the buffer's next batch overwrites.
  copier_.value().order(Lane::download, lane);
  for (std::size_t i = 0; i < batch.views.size(); ++i) {
    const Operand& operand = batch.operands[i];
    if (operand.home.offloaded && operand.written)
      copier_.value().copy(SpanKind::download, batch.bucket, operand.home, batch.views[i]);
  }
  downloading_ = buffers_.at(*batch.buffer).stored.get();
  downloading_->record(Lane::download);
}

void Offloader::finish() {
  // The lane runs in order, so the last download stands for all.
  if (Event* last = std::exchange(downloading_, nullptr)) comm_.wait(*last);
}

void Offloader::count(Memory& memory) const {
  for (const Buffer& buffer : buffers_) memory.scratch += buffer.memory.held_bytes();
  for (const View& view : outgrown_) memory.scratch += view.held_bytes();
}

}  // namespace shardline
