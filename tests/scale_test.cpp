// A thousand ranks, as threads.
#include <sys/wait.h>

#include <csignal>

#include "engine/optim/agreement.h"
#include "engine/profile/recording.h"
#include "tests/support/loop.h"
#include "tests/support/thread_job.h"

namespace {

using namespace shardline;

const Call kStep{"step()", 60};

/// The bytes that all ranks exchanged with the hub during `work`.
double traffic_of(const Team& team, const std::function<void()>& work) {
  team.barrier(kStep);
  const std::int64_t before = team.watchdog().traffic();
  work();
  return team.reduce(kStep, {.sums = {static_cast<double>(team.watchdog().traffic() - before)}}).sums.at(0);
}

void step_with_own_token_count(const Team& team) {
  const StepReport agreed = shardline::agree(team, kStep, false, [&] {
    StepReport own;
    own.gradients.present.assign(4000, true);
    own.gradients.counts.loss_weight = team.rank();
    own.stop_requested = team.rank() == team.size() - 1;
    return own;
  });
  EXPECT_EQ(agreed.gradients.counts.loss_weight, team.size() * (team.size() - 1) / 2);
  EXPECT_TRUE(agreed.stop_requested);
}

void gather_receipts(const Team& team) {
  const auto receipts = team.gather(kStep, std::string(5000, 'r') + std::to_string(team.rank()));
  EXPECT_EQ(std::ssize(receipts), team.rank() == 0 ? team.size() : 0);
}

/// The last rank begins each collective 3 ms after the others, who wait for it.
void profile(const Team& team) {
  const bool last = team.rank() == team.size() - 1;
  std::vector<Span> spans{{SpanKind::step, 0, 500}};
  for (int i = 0; i < 50; ++i) {
    spans.push_back({SpanKind::all_gather, 10.0 * i + (last ? 3 : 0), 10.0 * i + 5});
    spans.push_back({SpanKind::wait, spans.back().begin, spans.back().end});
  }
  Recording recording;
  share_spans(recording, team, "profile", spans);
  const Summary summary = summarize(recording);
  EXPECT_EQ(summary.slowest_rank, team.size() - 1);
  EXPECT_EQ(summary.wire_ms, 50 * 2);
  EXPECT_EQ(summary.table().find("sent no spans"), std::string::npos);
}

TEST(ThousandRanks, AStepASaveAndAProfileSendBytesInProportionToTheRanks) {
  in_processes(1, [](int) {
    const std::array works{&step_with_own_token_count, &gather_receipts, &profile};
    std::map<int, std::vector<double>> per_rank;
    for (const int size : {32, 1024}) {
      ThreadJob(size).run([&](const Team& team) {
        for (const auto work : works) {
          const double bytes = traffic_of(team, [&] { work(team); });
          if (team.rank() == 0) per_rank[size].push_back(bytes / size);
        }
      });
    }
    // Bytes that grew with the square of the ranks would be 32 times as many for each.
    for (std::size_t i = 0; i < works.size(); ++i)
      EXPECT_LT(per_rank[1024].at(i), 1.5 * per_rank[32].at(i)) << i;
  });
}

TEST(ThousandRanks, AKilledRankIsNamedOnAllTheOthers) {
  in_processes(1, [](int) {
    constexpr int kKilled = 700;
    ThreadJob job(1024);
    const pid_t child = ::fork();
    if (child == 0) {
      const Team team = job.join(kKilled);
      team.barrier(kStep);
      ::raise(SIGKILL);
    }
    std::atomic<int> told = 0;
    job.run(
        [&](const Team& team) {
          team.barrier(kStep);
          expect_error<RankError>([&] { team.barrier(kStep); }, {"rank 700 died"});
          ++told;
        },
        kKilled);
    EXPECT_EQ(told, 1023);
    ::waitpid(child, nullptr, 0);
  });
}

}  // namespace
