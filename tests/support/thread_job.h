// A job whose ranks are threads: the real hub, links and watchdogs, with no torch.
#pragma once

#include <stdexcept>

#include "engine/host/hub.h"
#include "engine/host/team.h"
#include "engine/util/text.h"

class ThreadJob {
 public:
  explicit ThreadJob(int size, double network_timeout = 30)
      : settings_{size, shardline::random_token(), 60, network_timeout} {
    shardline::allow_descriptors(3 * size + 64);
    hub_ = std::make_unique<shardline::Hub>(settings_, true);
    port_ = hub_->port();
  }

  /// Also works in a process that was forked before run().
  shardline::Team join(int rank) {
    std::string why;
    shardline::Descriptor socket;
    for (int attempt = 0; !socket && attempt < 30; ++attempt) {
      socket = shardline::try_connect("127.0.0.1", port_, why);
    }
    if (!socket) throw std::runtime_error("cannot reach the hub: " + why);
    auto link = std::make_unique<shardline::Link>(std::move(socket));
    auto hub = rank == 0 ? std::move(hub_) : nullptr;
    return {std::make_shared<shardline::Watchdog>(rank, settings_, std::move(link), std::move(hub)), rank,
            settings_.size};
  }

  /// Runs `body` on every rank but `absent`, and returns when all have left.
  void run(const std::function<void(const shardline::Team&)>& body, int absent = -1) {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < settings_.size; ++rank) {
      if (rank != absent) threads.emplace_back([&, rank] { body(join(rank)); });
    }
  }

 private:
  shardline::JobSettings settings_;
  std::unique_ptr<shardline::Hub> hub_;
  int port_ = 0;
};
