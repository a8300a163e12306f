#pragma once

#include "engine/device/view.h"
#include "engine/util/descriptor.h"

namespace shardline {

/// Makes memory in pieces that any process of the host can map, side by side, for one device to use.
/// A piece lives until its last mapping has gone, even if the process that made it has ended.
class Mapper {
 public:
  struct Piece {
    Descriptor handle;
    std::int64_t bytes = 0;  ///< A multiple of granularity().
  };

  enum class Access : std::uint8_t {
    read_write,
    read_only,
    /// A write goes to a private copy of its page. Only the CPU can do that.
    copy_on_write,
  };

  virtual ~Mapper() = default;
  [[nodiscard]] virtual std::int64_t granularity() const = 0;
  /// In the host memory of Backend::make_mapper(), the piece holds zeros.
  virtual Descriptor create(std::int64_t bytes) = 0;
  virtual View map(const std::vector<Piece>& pieces, Access access) = 0;
  /// Between mapped memory and the device's own, on the current stream, and without a kernel.
  virtual void copy(const View& to, const View& from) = 0;
  /// Whether the current stream's work is recorded in a graph, which would keep the addresses that it is
  /// given.
  [[nodiscard]] virtual bool capturing() const { return false; }

  [[nodiscard]] std::int64_t rounded_up(std::int64_t bytes) const {
    return (bytes + granularity() - 1) / granularity() * granularity();
  }
  /// Memory that only this process maps.
  View allocate(std::int64_t bytes);
};

/// Anonymous files, for the CPU.
std::unique_ptr<Mapper> host_mapper();

/// Whether this process may have written to a copy-on-write mapping.
bool has_private_pages(const View& mapping);
/// The mapping shows the shared memory again.
void drop_private_pages(const View& mapping);

}  // namespace shardline
