#include "engine/host/team.h"

#include <algorithm>

#include "engine/host/exchange.h"
#include "engine/util/failure.h"

namespace shardline {

std::string Team::exchange(const Call& call, Request request) const {
  if (size_ > 1) return watchdog_->call_hub(call, id_, std::move(request));
  watchdog_->check();
  Exchange alone(1, request);
  alone.add(0, std::move(request.payload));
  return std::move(alone.results().back().bytes);
}

Team Team::split(const Call& call, int color) const {
  if (size_ == 1) return *this;
  const std::string result = exchange(call, {Collective::split, to_wire(color)});
  Unpacker read(result);
  Team part = *this;
  part.id_ = read.next<int>();
  part.members_ = std::make_shared<const std::vector<int>>(read.next<std::vector<int>>());
  part.size_ = static_cast<int>(part.members_->size());
  part.rank_ = static_cast<int>(std::ranges::find(*part.members_, job_rank(rank_)) - part.members_->begin());
  return part;
}

Reduced Team::reduce(const Call& call, const Report& report) const {
  return from_wire<Reduced>(exchange(call, {Collective::reduce, to_wire(report)}));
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
  if (all.note_from >= 0) from_wire<Failure>(all.note).raise(job_rank(rank_), job_rank(all.note_from));
  return all;
}

void Team::together(const Call& call, const std::function<void()>& work) const {
  reduce_together(call, [&] {
    work();
    return Report();
  });
}

}  // namespace shardline
