#include "engine/util/failure.h"

#include <c10/util/Exception.h>

#include <mutex>

#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {
namespace {

std::mutex advisors_mutex;
std::vector<std::weak_ptr<MemoryAdvisor>> advisors;

}  // namespace

void add_memory_advisor(const std::shared_ptr<MemoryAdvisor>& advisor) {
  const std::scoped_lock lock(advisors_mutex);
  std::erase_if(advisors, [](const auto& each) { return each.expired(); });
  advisors.push_back(advisor);
}

std::vector<std::string> memory_advice() {
  const std::scoped_lock lock(advisors_mutex);
  std::vector<std::string> lines;
  for (const auto& each : advisors) {
    if (const auto advisor = each.lock()) std::ranges::move((*advisor)(), std::back_inserter(lines));
  }
  return lines;
}

Failure Failure::current() {
  try {
    throw;
  } catch (const PlacementError& error) {
    return {Kind::placement, error.what()};
  } catch (const CheckpointError& error) {
    return {Kind::checkpoint, error.what()};
  } catch (c10::OutOfMemoryError& error) {
    for (std::string& line : error.context().empty() ? memory_advice() : std::vector<std::string>())
      error.add_context(std::move(line));
    return {Kind::other, error.what_without_backtrace()};
  } catch (const c10::Error& error) {
    return {Kind::other, error.what_without_backtrace()};
  } catch (const std::exception& error) {
    return {Kind::other, error.what()};
  } catch (...) {
    return {Kind::other, "an exception of unknown type"};
  }
}

void Failure::raise(int rank, int origin) const {
  // These two name the rank that they come from.
  if (kind == Kind::placement) throw PlacementError(message);
  if (kind == Kind::checkpoint) throw CheckpointError(message);
  throw RankError(text("RankError on rank {}: rank {} failed: {}", rank, origin, message));
}

}  // namespace shardline
