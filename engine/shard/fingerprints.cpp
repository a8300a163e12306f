#include "engine/shard/fingerprints.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "engine/dispatch/dispatch.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

/// The bytes are read as a matrix of 64-bit words, whose row and column sums are hashed with their indices.
/// So position counts, integer sums are exact in any order, and nothing as large as the tensor is allocated.
at::Tensor checksum_of(const at::Tensor& tensor) {
  constexpr std::int64_t kColumns = 1021;  // a prime, so that no tensor's own rows line up with these
  constexpr std::int64_t kOddMultiplier = 0x5851f42d4c957f2d;
  View bytes = View::of(tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous()).as(DType::byte);
  const std::int64_t body = bytes.count - bytes.count % (8 * kColumns);
  at::Tensor sums = bytes.part(body, bytes.count - body).tensor().to(c10::kLong);
  if (body > 0) {
    if (bytes.tensor().storage_offset() % 8 != 0) bytes = View::of(bytes.tensor().clone());
    const at::Tensor words = bytes.part(0, body).tensor().view(c10::kLong).view({-1, kColumns});
    sums = at::cat({words.sum(0), words.sum(1), sums});
  }
  sums.add_(at::arange(1, sums.numel() + 1, sums.options()), kOddMultiplier);
  return sums.bitwise_xor_(sums.bitwise_right_shift(31)).square_().sum();
}

}  // namespace

void Fingerprints::add_bytes(const std::string& name, const at::Tensor& tensor) {
  const at::Tensor checksum = checksum_of(addressable(tensor));
  if (checksum.is_cpu()) return add(name, checksum.item<std::int64_t>());
  prints_.push_back({name, 0, checksum});
}

void Fingerprints::add_number(const std::string& name, const at::Tensor& number) {
  prints_.push_back({name, 0, number.to(c10::kDouble, false, true).view(c10::kLong).squeeze()});
}

void Fingerprints::append(const Fingerprints& other) {
  prints_.insert(prints_.end(), other.prints_.begin(), other.prints_.end());
}

std::optional<std::string> Fingerprints::first_unlike(const Fingerprints& other) const {
  const auto [ours, theirs] = std::ranges::mismatch(
      prints_, other.prints_, [](const Print& a, const Print& b) { return to_wire(a) == to_wire(b); });
  if (ours != prints_.end()) return ours->name;
  return theirs != other.prints_.end() ? std::optional(theirs->name) : std::nullopt;
}

std::optional<Fingerprints::Difference> Fingerprints::compare(const Team& team, const Call& call) const {
  Fingerprints own;
  for (const Print& print : prints_) {
    print.on_device.defined() ? own.add(print.name, print.on_device.item<std::int64_t>())
                              : own.prints_.push_back(print);
  }
  const int other = team.reduce(call, {.digest = std::hash<std::string>()(to_wire(own))}).dissenter;
  if (other < 0) return std::nullopt;
  const Fingerprints first = team.broadcast(call, own);
  return Difference{first.first_unlike(team.broadcast(call, own, other)).value_or(""), other};
}

void LateComparison::start(const Fingerprints& fingerprints) {
  std::vector<std::string> names;
  std::vector<at::Tensor> checksums;
  for (const auto& [name, digest, on_device] : fingerprints.prints_) {
    if (!on_device.defined()) continue;
    names.push_back(name);
    checksums.push_back(on_device.to(kernels_.device()));  // loaded state may be on any device
  }
  if (names.empty() || comm_.team().size() == 1) return;
  const at::Tensor own = at::stack(checksums);
  const at::Tensor first = own.clone();
  comm_.broadcast(View::of(first));
  const at::Tensor differs = kernels_.allocate_pinned(own.numel()).tensor();
  differs.copy_(own.ne(first).to(c10::kByte), true);
  under_way_.push_back({std::move(names), differs, comm_.make_event()});
  under_way_.back().arrived->record(Lane::compute);
}

void LateComparison::check(bool waits_for_all) {
  for (; !under_way_.empty() && (waits_for_all || under_way_.front().arrived->done());
       under_way_.pop_front()) {
    const auto& [names, differs, arrived] = under_way_.front();
    // The copy from the device may not have run yet.
    if (waits_for_all) arrived->synchronize();
    comm_.team().watchdog().check();  // an abort ends the wait too, and leaves nonsense
    const std::span flags(differs.const_data_ptr<std::uint8_t>(), names.size());
    const auto found = std::ranges::find(flags, 1);
    if (found == flags.end()) continue;
    const std::string name = names[found - flags.begin()];
    under_way_.clear();
    throw RankError(text(
        "RankError on rank {0}: {1} was written in an earlier step with other values on rank {0} than on "
        "rank "
        "0.\nThat step has been applied, so resume from a checkpoint. Write the same values on all ranks.",
        comm_.team().rank(), name));
  }
}

}  // namespace shardline
