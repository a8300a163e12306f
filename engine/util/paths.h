// Paths as users type them, and as network file systems cache them.
#pragma once

#include <filesystem>
#include <functional>

namespace shardline {

/// Where to write. Expands `~`, `~user` and `file://`. Throws FileError for any other URL.
std::filesystem::path target_path(const std::filesystem::path& typed);

/// Where to read. The same, except that the first release took `~/run` and `s3://bucket` for
/// relative paths, so what it saved there is found too.
std::filesystem::path source_path(const std::filesystem::path& typed);

/// Whether anything has this name, even if an NFS client remembers that nothing had.
bool exists_now(const std::filesystem::path& path);

/// Calls `done` until it returns true, which is returned, or until `seconds` have passed.
bool poll_until(double seconds, const std::function<bool()>& done);

}  // namespace shardline
