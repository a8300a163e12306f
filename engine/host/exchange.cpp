#include "engine/host/exchange.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

namespace shardline {

Exchange::Exchange(int size, const Request& first)
    : first_{.kind = first.kind, .root = first.root, .sequence = first.sequence}, parts_(size) {}

bool Exchange::matches(const Request& request) const {
  return request.kind == first_.kind && request.root == first_.root && request.sequence == first_.sequence;
}

void Exchange::add(int rank, std::string payload) {
  parts_.at(rank) = std::move(payload);
  ++arrived_;
  if (first_.kind != Collective::reduce) return;
  // A report is folded as soon as those of all lower ranks are. Sums then round alike on every run.
  for (; folded_ < std::ssize(parts_) && parts_[folded_]; ++folded_) {
    fold(folded_, *parts_[folded_]);
    parts_[folded_].reset();
  }
}

void Exchange::fold(int rank, std::string_view bytes) {
  PackedBits flags;
  Report report;
  Unpacker{bytes}(flags, report.sums, report.digest, report.note);
  if (rank == 0) reduced_.digest = report.digest;
  flags_.count = std::max(flags_.count, flags.count);
  flags_.bytes.resize(std::max(flags_.bytes.size(), flags.bytes.size()));
  std::transform(flags.bytes.begin(), flags.bytes.end(), flags_.bytes.begin(), flags_.bytes.begin(),
                 std::bit_or<>());
  reduced_.sums.resize(std::max(reduced_.sums.size(), report.sums.size()));
  for (std::size_t i = 0; i < report.sums.size(); ++i) reduced_.sums[i] += report.sums[i];
  if (reduced_.dissenter < 0 && report.digest != reduced_.digest) reduced_.dissenter = rank;
  if (reduced_.note_from < 0 && !report.note.empty()) {
    reduced_.note = report.note;
    reduced_.note_from = rank;
  }
}

std::vector<Exchange::Result> Exchange::results() {
  std::vector<int> all(parts_.size());
  std::iota(all.begin(), all.end(), 0);
  if (first_.kind == Collective::reduce) {
    reduced_.flags = from_wire<std::vector<bool>>(to_wire(flags_));
    return {{all, to_wire(reduced_)}};
  }
  if (first_.kind == Collective::broadcast) return {{all, std::move(*parts_.at(first_.root))}};
  if (first_.kind == Collective::split) {
    std::map<std::string, std::vector<int>> by_color;
    for (const int rank : all) by_color[*parts_[rank]].push_back(rank);
    std::vector<Result> teams;
    for (auto& [color, ranks] : by_color) teams.push_back({std::move(ranks), ""});
    return teams;
  }
  // A vector on the wire is its length, then its elements as each rank packed them.
  std::string values = to_wire(parts_.size());
  for (const auto& part : parts_) values += *part;
  if (first_.kind == Collective::all_gather) return {{all, std::move(values)}};
  return {{{all.begin() + 1, all.end()}, to_wire(std::size_t{0})}, {{0}, std::move(values)}};
}

}  // namespace shardline
