#include "engine/host/team.h"

#include "engine/util/failure.h"

namespace shardline {

Reduced Team::reduce(const Call& call, const Report& report) const {
  const std::vector<Report> reports = all_gather(call, report);
  Reduced all;
  all.digest = reports.front().digest;
  for (int r = 0; r < size_; ++r) {
    const Report& one = reports[r];
    all.flags.resize(std::max(all.flags.size(), one.flags.size()));
    all.sums.resize(std::max(all.sums.size(), one.sums.size()));
    for (std::size_t i = 0; i < one.flags.size(); ++i) all.flags[i] = all.flags[i] || one.flags[i];
    for (std::size_t i = 0; i < one.sums.size(); ++i) all.sums[i] += one.sums[i];
    if (all.dissenter < 0 && one.digest != all.digest) all.dissenter = r;
    if (all.note_from >= 0 || one.note.empty()) continue;
    all.note = one.note;
    all.note_from = r;
  }
  return all;
}

Reduced Team::reduce_together(const Call& call, const std::function<Report()>& make) const {
  Report own;
  std::exception_ptr thrown;
  try {
    own = make();
  } catch (...) {
    if (watchdog_->failed()) throw;
    own.note = to_wire(Failure::current());
    thrown = std::current_exception();
  }
  Reduced all = reduce(call, own);
  if (thrown) std::rethrow_exception(thrown);
  if (all.note_from >= 0) from_wire<Failure>(all.note).raise(rank_, all.note_from);
  return all;
}

void Team::together(const Call& call, const std::function<void()>& work) const {
  reduce_together(call, [&] {
    work();
    return Report();
  });
}

}  // namespace shardline
