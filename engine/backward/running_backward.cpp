#include "engine/backward/running_backward.h"

#include "engine/internals/torch_internals.h"

namespace shardline {
namespace {

std::mutex latest_mutex;
std::weak_ptr<RunningBackward> latest;

/// Autograd's hold on a backward. A graph that throws drops its callbacks without running them, and
/// the other ranks are waiting for this rank's buckets.
struct Ticket {
  explicit Ticket(std::shared_ptr<RunningBackward> backward) : backward(std::move(backward)) {}
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  ~Ticket() {
    try {
      if (backward) backward->finish(true);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the graph's own error is on its way to the user
    }
  }

  std::shared_ptr<RunningBackward> backward;
};

void finish_with_graph(std::shared_ptr<RunningBackward> backward) {
  internals::after_current_graph([ticket = std::make_shared<Ticket>(std::move(backward))] {
    const auto inner = std::make_shared<Ticket>(std::move(ticket->backward));
    // Reentrant checkpointing runs a graph inside a node of the outer one, which is yet to end.
    const bool nested = internals::after_enclosing_node([inner] {
      if (inner->backward) finish_with_graph(std::move(inner->backward));
    });
    if (!nested) std::exchange(inner->backward, nullptr)->finish(false);
  });
}

}  // namespace

std::shared_ptr<RunningBackward> RunningBackward::start() {
  auto backward = std::make_shared<RunningBackward>();
  const std::scoped_lock lock(latest_mutex);
  latest = backward;
  return backward;
}

std::shared_ptr<RunningBackward> RunningBackward::current() {
  const std::scoped_lock lock(latest_mutex);
  const auto backward = latest.lock();
  return backward && !backward->finished_ ? backward : nullptr;
}

void RunningBackward::finish_abandoned() {
  const auto backward = current();
  if (backward && backward->owned_by_graph_ && internals::current_graph() < 0) backward->finish(true);
}

void RunningBackward::join(std::int64_t place, const std::shared_ptr<Member>& member) {
  const std::scoped_lock lock(mutex_);
  members_[place] = member;
}

bool RunningBackward::has_uneven_member() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(members_, [](const auto& entry) {
    const auto member = entry.second.lock();
    return member && member->is_uneven();
  });
}

void RunningBackward::finish(bool threw) {
  const std::scoped_lock lock(mutex_);
  std::exception_ptr first_error;
  for (const auto& [place, member] : std::exchange(members_, {})) {
    try {
      if (const auto alive = member.lock()) alive->finish_pass(threw);
    } catch (...) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  finished_ = true;
  if (first_error) std::rethrow_exception(first_error);
}

void RunningBackward::finish_with_graph() {
  owned_by_graph_ = true;
  shardline::finish_with_graph(shared_from_this());
}

}  // namespace shardline
