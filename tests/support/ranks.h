// Runs a test's body in real processes. The test's own process never touches a tensor, so that it
// can fork.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <set>

#include "shardline/shardline.h"

enum class On : std::uint8_t {
  native,  ///< The CPU over shared memory, or the GPUs where SHARDLINE_TEST_GPU is set.
  gloo,    ///< The CPU over Gloo.
  sim,     ///< The simulated accelerator. Any race fails the test.
};

inline std::string name_of(On on) { return std::array{"native", "gloo", "sim"}.at(static_cast<int>(on)); }

bool testing_gpu();

/// Fails the test unless `body` ends without a failure on every rank but the `doomed`.
/// Returns what the ranks wrote to stderr.
std::string in_processes(int ranks, const std::function<void(int rank)>& body,
                         const std::set<int>& doomed = {});

shardline::World join_on(On on, const shardline::WorldOptions& options = {});

/// The same, in ranks that have joined.
std::string on_ranks(int ranks, On on, const std::function<void(const shardline::World&)>& body,
                     const std::set<int>& doomed = {});

/// Expects `work` to throw an `Error` whose message has all of `phrases`.
template <class Error>
void expect_error(const std::function<void()>& work, const std::vector<std::string>& phrases) {
  try {
    work();
    ADD_FAILURE() << "nothing was thrown, and this was expected: " << testing::PrintToString(phrases);
  } catch (const Error& error) {
    for (const std::string& phrase : phrases) {
      EXPECT_NE(std::string_view(error.what()).find(phrase), std::string_view::npos)
          << "'" << phrase << "' is not in: " << error.what();
    }
  }
}

/// A folder that is removed when the test ends.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, const std::string& content);
