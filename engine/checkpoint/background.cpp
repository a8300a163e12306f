#include "engine/checkpoint/background.h"

#include <c10/util/ScopeExit.h>

#include <cstdio>
#include <iostream>

#include "engine/checkpoint/weights.h"
#include "engine/util/failure.h"
#include "engine/util/paths.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

/// The saves of this process that are under way, or whose failure has not been reported.
struct OpenSaves {
  struct Save {
    Team team;
    std::shared_future<void> finished;
    std::shared_ptr<std::atomic<bool>> unreported;
  };
  std::mutex mutex;
  std::vector<Save> saves;

  static OpenSaves& of_process() {
    static auto* const all = new OpenSaves;  // never destroyed, since exit needs it
    return *all;
  }

  void add(Save save) {
    [[maybe_unused]] static const int registered = ::on_exit(&finish_at_exit, nullptr);
    const std::scoped_lock lock(mutex);
    std::erase_if(saves, [](const Save& earlier) {
      return earlier.finished.wait_for(std::chrono::seconds(0)) == std::future_status::ready &&
             !*earlier.unreported;
    });
    saves.push_back(std::move(save));
  }

  /// Returns them once their threads have ended. A forked child has no such threads.
  std::vector<Save> joined() {
    std::unique_lock lock(mutex);
    std::vector<Save> own = saves;
    lock.unlock();
    std::erase_if(own, [](const Save& save) { return save.team.watchdog().inherited(); });
    for (const Save& save : own) save.finished.wait();
    return own;
  }

  static void finish_at_exit(int status, void* /*argument*/) {
    for (const Save& save : of_process().joined()) {
      if (status != 0 || !*save.unreported) continue;
      save.team.watchdog().leave(1);
      std::fflush(nullptr);
      std::_Exit(1);
    }
  }
};

/// Waits as long as the rank's file keeps growing. A rank that is ending after a fault elsewhere
/// still finishes its file, so the job's failure only shortens the patience.
Receipt await_receipt(const fs::path& data, int rank, const Team& team, double timeout) {
  constexpr double kPatienceAfterFault = 5;
  const fs::path path = receipt_path(data, rank);
  const auto length = std::ssize(to_wire(Receipt()));
  std::uintmax_t size = 0;
  double last_growth = seconds_now();
  poll_until(HUGE_VAL, [&] {
    if (exists_now(path) && File::open(path).size() == length) return true;
    if (is_cancelled(data)) {
      throw FileError(data.parent_path(),
                      "was not saved: another rank failed, or another job saved there meanwhile.");
    }
    std::error_code ignored;
    const std::uintmax_t now = fs::file_size(data / rank_file_name(rank), ignored);
    if (std::exchange(size, now) != now) last_growth = seconds_now();
    const double patience = team.watchdog().failed() ? kPatienceAfterFault : timeout;
    if (seconds_now() - last_growth < patience) return false;
    throw FileError(data.parent_path(),
                    text("was not saved: rank {} has written nothing for {:.0f} s. Look at "
                         "that rank and its file system.",
                         rank, patience));
  });
  return from_wire<Receipt>(File::open(path).read(0, length));
}

void commit_when_all_have_written(SaveWork& work, const Receipt& own, const Team& team, double timeout) {
  std::vector receipts{own};
  for (int rank = 1; rank < team.size(); ++rank) {
    receipts.push_back(await_receipt(work.data_folder, rank, team, timeout));
  }
  work.commit(receipts);
  for (int rank = 1; rank < team.size(); ++rank) ::unlink(receipt_path(work.data_folder, rank).c_str());
}

/// The body of a save's thread. It sets `written`, and returns rank 0's error, if any.
std::exception_ptr write_in_background(SaveWork work, const Team& team, double timeout,
                                       std::promise<void>& written, std::atomic<bool>& unreported) {
  const auto report = [&] {
    unreported = true;
    std::cerr << text("shardline: a background save failed on rank {}: {}\n", team.rank(),
                      Failure::current().message);
    return std::current_exception();
  };
  Receipt receipt;
  try {
    const auto release = c10::make_scope_exit([&] { work.snapshot->release(); });
    receipt = write_rank_file(work.data_folder, team.rank(), std::move(work.tensors));
    if (team.rank() > 0) {
      File file = File::create(receipt_path(work.data_folder, team.rank()));
      file.append(to_wire(receipt));
      file.commit();
    }
  } catch (...) {
    // If the save was cancelled already, this error is only an effect of the one that cancelled it.
    const bool first = cancel_save(work.data_folder) || !is_cancelled(work.data_folder);
    const std::exception_ptr error = first || team.rank() == 0 ? report() : nullptr;
    first ? written.set_exception(error) : written.set_value();
    return error;
  }
  written.set_value();
  try {
    if (team.rank() == 0) commit_when_all_have_written(work, receipt, team, timeout);
  } catch (...) {
    return report();
  }
  return nullptr;
}

}  // namespace

void SaveWork::commit(const std::vector<Receipt>& receipts) {
  std::ranges::transform(receipts, manifest.files.begin(), &Receipt::saved_file);
  replacement->commit(manifest);
}

BackgroundSave::BackgroundSave(Team team, double timeout, SaveWork work)
    : team_(std::move(team)),
      timeout_(timeout),
      data_folder_(work.data_folder),
      snapshot_(work.snapshot),
      unreported_(std::make_shared<std::atomic<bool>>(false)) {
  std::promise<void> written;
  std::promise<void> finished;
  written_ = written.get_future();
  finished_ = finished.get_future();
  std::thread([work = std::move(work), team = team_, timeout, unreported = unreported_,
               written = std::move(written), finished = std::move(finished)]() mutable {
    const std::exception_ptr error =
        write_in_background(std::move(work), team, timeout, written, *unreported);
    error ? finished.set_exception(error) : finished.set_value();
  }).detach();
  OpenSaves::of_process().add({team_, finished_, unreported_});
}

void BackgroundSave::report(const Call& call, const std::shared_future<void>& stage) const {
  while (stage.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) team_.watchdog().poll();
  team_.together(call, [&] {
    as_checkpoint_error(text(" on rank {}, in a background save", team_.rank()), [&] { stage.get(); });
  });
}

void BackgroundSave::wait(const std::string& call) {
  if (!settled_) {
    team_.watchdog().check_caller(call);
    try {
      report({call, timeout_}, written_);
      report({call, timeout_}, finished_);
    } catch (const CheckpointError&) {
      failure_ = std::current_exception();
      cancel_save(data_folder_);
      join();
    }
    settled_ = true;
    *unreported_ = false;
  }
  if (failure_) std::rethrow_exception(failure_);
}

void BackgroundSave::settle(const std::string& call) {
  try {
    if (!settled_) wait(call);
  } catch (const CheckpointError& error) {
    throw CheckpointError(
        text("{}\nThat was the previous save. This {} did nothing, so call it again.", error.what(), call));
  }
}

void BackgroundSave::join() const {
  if (!team_.watchdog().inherited()) finished_.wait();
}

void BackgroundSave::join_all() { OpenSaves::of_process().joined(); }

}  // namespace shardline
