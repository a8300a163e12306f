#include "engine/shard/edit_check.h"

#include <bit>

#include "engine/dispatch/write_watch.h"
#include "engine/shard/flags.h"
#include "engine/util/digest.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

/// A sum of the tensor's bytes as 64-bit words, which is exact in any order.
at::Tensor checksum_of(const at::Tensor& tensor) {
  View bytes = View::of(tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous()).as(DType::byte);
  if (reinterpret_cast<std::uintptr_t>(bytes.data) % 8 != 0) bytes = View::of(bytes.tensor().clone());
  const std::int64_t tail = bytes.count % 8;
  return bytes.part(0, bytes.count - tail)
      .tensor()
      .view(c10::kLong)
      .sum()
      .add(bytes.part(bytes.count - tail, tail).tensor().sum());
}

}  // namespace

std::optional<std::pair<int, int>> first_difference(const Team& team, const Call& call,
                                                    const std::vector<at::Tensor>& tensors) {
  if (tensors.empty() || team.size() == 1) return std::nullopt;
  std::vector<at::Tensor> sums;
  for (const at::Tensor& tensor : tensors) sums.push_back(checksum_of(tensor));
  std::vector<std::int64_t> own;
  Digest digest;
  for (const at::Tensor& sum : sums) digest.add(own.emplace_back(sum.item<std::int64_t>()));
  const int other = team.reduce(call, {.digest = digest.value()}).dissenter;
  if (other < 0) return std::nullopt;
  const std::vector<std::int64_t> first = team.broadcast(call, own);
  const std::vector<std::int64_t> differing = team.broadcast(call, own, other);
  return std::pair(static_cast<int>(std::ranges::mismatch(first, differing).in1 - first.begin()), other);
}

EditCheck::Writes EditCheck::report() const {
  Writes writes;
  for (int p = 0; p < count(); ++p) {
    const at::Tensor& tensor = item(p).tensor;
    const bool written = tensor._version() != watched_[p].version ||
                         tensor.storage().unsafeGetStorageImpl() != watched_[p].storage ||
                         maybe_written(tensor.storage()).value_or(false);
    writes.written.push_back(written);
    writes.unwritten.push_back(!written);
  }
  return writes;
}

void EditCheck::verify(const Writes& on_any_rank) {
  // Comparing waits for the device. A weight that all ranks write in every step, such as a clamped
  // one, is therefore compared at its 1st, 2nd, 4th ... write, and then at every 64th.
  constexpr std::uint64_t kLongestPause = 64;
  std::vector<int> compared;
  std::vector<at::Tensor> tensors;
  for (int p = 0; p < count(); ++p) {
    if (!on_any_rank.written[p] || item(p).tensor.numel() == 0) continue;
    const std::uint64_t time = watched_[p].times_written + 1;
    if (on_any_rank.unwritten[p] || std::has_single_bit(time) || time % kLongestPause == 0) {
      compared.push_back(p);
      tensors.push_back(item(p).tensor);
    }
  }
  if (const auto difference = first_difference(comm_.team(), comm_.call(), tensors)) {
    throw RankError(
        text("RankError on rank {}: {} was written, and now differs between rank 0 and rank {}.\nWrite the "
             "same values on "
             "all ranks. A write that depends on the batch, as an Embedding's max_norm makes in forward, "
             "cannot be the "
             "same: make it on the whole weight after each step.",
             comm_.team().rank(), item(compared[difference->first]).name, difference->second));
  }
  for (int p = 0; p < count(); ++p) watched_[p].times_written += on_any_rank.unwritten[p] ? 0 : 1;
}

void EditCheck::verify_now(Among weights) {
  Writes writes = report();
  for (auto p = static_cast<int>(frozen_.size()); weights == Among::frozen && p < count(); ++p) {
    writes.written[p] = false;
    writes.unwritten[p] = true;
  }
  const Reduced all = comm_.team().reduce(comm_.call(), {flags_of(writes)});
  FlagReader(all.flags)(writes);
  verify(writes);
}

void EditCheck::watch() {
  watched_.resize(count());
  for (int p = 0; p < count(); ++p) {
    const at::Tensor& tensor = item(p).tensor;
    watched_[p].version = tensor._version();
    watched_[p].storage = tensor.storage().unsafeGetStorageImpl();
    watch_writes(tensor.storage());
  }
}

}  // namespace shardline
