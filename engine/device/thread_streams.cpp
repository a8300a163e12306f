#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "engine/device/streams.h"
#include "engine/util/clock.h"

namespace shardline {
namespace {

/// Runs work in order. A ticket is the number of jobs submitted up to some point.
class Worker {
 public:
  explicit Worker(std::function<void()> poll) : poll_(std::move(poll)) {}

  std::uint64_t submit(std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(work));
    arrived_.notify_one();
    return ++submitted_;
  }

  std::uint64_t ticket() {
    const std::scoped_lock lock(mutex_);
    return submitted_;
  }

  bool reached(std::uint64_t ticket) {
    const std::scoped_lock lock(mutex_);
    return completed_ >= ticket;
  }

  void wait(std::uint64_t ticket) {
    std::unique_lock lock(mutex_);
    while (!finished_.wait_for(lock, std::chrono::milliseconds(50), [&] { return completed_ >= ticket; })) {
      lock.unlock();
      poll_();
      lock.lock();
    }
    if (error_) std::rethrow_exception(error_);
  }

  /// Ends, since every job ends once the watchdog has reported a fault.
  void wait_quietly(std::uint64_t ticket) {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return completed_ >= ticket; });
  }

  void run() {
    std::unique_lock lock(mutex_);
    while (true) {
      arrived_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
      if (queue_.empty()) return;
      std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      std::exception_ptr error = error_;
      lock.unlock();
      try {
        if (!error) work();
      } catch (...) {
        error = std::current_exception();
      }
      work = nullptr;
      lock.lock();
      error_ = error;
      ++completed_;
      finished_.notify_all();
    }
  }

  void stop() {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    arrived_.notify_one();
  }

 private:
  std::function<void()> poll_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::condition_variable finished_;
  std::deque<std::function<void()>> queue_;
  std::uint64_t submitted_ = 0;
  std::uint64_t completed_ = 0;
  std::exception_ptr error_;
  bool stopping_ = false;
};

/// A worker for each lane but compute, which starts when the lane is first used.
class Workers {
 public:
  explicit Workers(std::function<void()> poll) : poll_(std::move(poll)) {}

  std::shared_ptr<Worker> operator[](Lane lane) {
    const std::scoped_lock lock(mutex_);
    auto& [worker, thread] = started_.at(static_cast<std::size_t>(lane));
    if (!worker) {
      worker = std::make_shared<Worker>(poll_);
      thread = std::thread([running = worker] { running->run(); });
    }
    return worker;
  }

  void drain() {
    for (const auto& [worker, thread] : started_) {
      if (worker) worker->wait_quietly(worker->ticket());
    }
  }

  void stop() {
    for (auto& [worker, thread] : started_) {
      if (!worker) continue;
      worker->stop();
      thread.join();
    }
  }

 private:
  std::function<void()> poll_;
  std::mutex mutex_;
  std::array<std::pair<std::shared_ptr<Worker>, std::thread>, kLanes> started_;
};

class ThreadEvent final : public Event {
 public:
  ThreadEvent(std::shared_ptr<Workers> workers, bool timed)
      : workers_(std::move(workers)), seconds_(timed ? std::make_shared<double>() : nullptr) {}

  void record(Lane lane) override {
    worker_ = lane == Lane::compute ? nullptr : (*workers_)[lane];
    if (!worker_) {
      if (seconds_) *seconds_ = seconds_now();
    } else if (seconds_) {
      ticket_ = worker_->submit([seconds = seconds_] { *seconds = seconds_now(); });
    } else {
      ticket_ = worker_->ticket();
    }
  }

  void block(Lane lane) override {
    if (lane == Lane::compute) return synchronize();
    // Compute has finished whatever it recorded, so no worker need wait for that.
    if (worker_)
      (*workers_)[lane]->submit([other = worker_, ticket = ticket_] { other->wait_quietly(ticket); });
  }

  [[nodiscard]] bool done() const override { return !worker_ || worker_->reached(ticket_); }
  void synchronize() override {
    if (worker_) worker_->wait(ticket_);
  }

  [[nodiscard]] double milliseconds_until(const Event& later) const override {
    return 1e3 * (*dynamic_cast<const ThreadEvent&>(later).seconds_ - *seconds_);
  }

 private:
  std::shared_ptr<Workers> workers_;
  std::shared_ptr<Worker> worker_;  ///< Of the lane that it was recorded on. Null for compute.
  std::shared_ptr<double> seconds_;
  std::uint64_t ticket_ = 0;
};

class ThreadStreams final : public Streams {
 public:
  explicit ThreadStreams(std::function<void()> poll) : workers_(std::make_shared<Workers>(std::move(poll))) {}
  ~ThreadStreams() override { workers_->stop(); }

  std::unique_ptr<Event> make_event(bool timed) override {
    return std::make_unique<ThreadEvent>(workers_, timed);
  }
  void enqueue(Lane lane, std::function<void()> work) override { (*workers_)[lane]->submit(std::move(work)); }
  void note_use(const c10::DataPtr& /*memory*/) override {}
  void follow() override {}
  void drain() noexcept override { workers_->drain(); }

 private:
  std::shared_ptr<Workers> workers_;
};

}  // namespace

std::unique_ptr<Streams> thread_streams(std::function<void()> poll) {
  return std::make_unique<ThreadStreams>(std::move(poll));
}

}  // namespace shardline
