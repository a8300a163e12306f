#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace shardline {

struct Recording;

/// One rank's means per step. docs/profiling.md defines each figure.
struct Summary {
  struct Bucket {
    std::string parameters;
    std::int64_t bytes = 0;
    double communication_ms = 0;
    double exposed_ms = 0;
  };

  std::int64_t steps = 0;
  double step_ms = 0;
  double compute_ms = 0;
  double communication_ms = 0;
  double exposed_ms = 0;
  double overlap = 0;         ///< From 0 to 1.
  double reduce_overlap = 0;  ///< The same, of reduce-scatters alone.
  double wire_ms = 0;
  double peer_wait_ms = 0;
  double bandwidth = 0;  ///< Bytes sent per second on the wire.
  int slowest_rank = 0;
  std::vector<Bucket> buckets;
  std::vector<std::string> advice;
  /// Fetching weights and offloading, which the figures of communication leave out.
  double copy_ms = 0;
  double copy_overlap = 0;  ///< From 0 to 1.
  double uploaded_bytes = 0;
  double downloaded_bytes = 0;

  /// All of the above, to print.
  [[nodiscard]] std::string table() const;
};

/// A finished profile. Its calls are local: any rank may make them alone.
class Profile {
 public:
  [[nodiscard]] Summary summary() const;
  /// A Chrome trace, which Perfetto opens.
  void write_trace(const std::filesystem::path& file) const;
  /// One page that needs no other file.
  void write_html(const std::filesystem::path& file) const;

  /// Internal.
  explicit Profile(std::shared_ptr<const Recording> recording) : recording_(std::move(recording)) {}

 private:
  std::shared_ptr<const Recording> recording_;
};

}  // namespace shardline
