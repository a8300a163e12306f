// Files that are whole or absent, also after a crash.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>
#include <vector>

#include "engine/util/descriptor.h"
#include "shardline/errors.h"

namespace shardline {

/// Its message starts with the path.
struct FileError : Error {
  FileError(const std::filesystem::path& path, std::string_view problem);
  /// With the text of `errno`.
  static FileError from_errno(const std::filesystem::path& path, std::string_view action);
};

class File {
 public:
  /// Fails if anything has that name.
  static File create(const std::filesystem::path& path);
  /// Refuses all but a regular file, or a link to one.
  static File open(const std::filesystem::path& path);

  /// Takes the permissions of the file that it is to replace, if there is one.
  void take_mode_of(const std::filesystem::path& other);
  void append(std::string_view bytes);
  /// Returns once the content is on the disk, and closes the file.
  void commit();
  void read(std::int64_t offset, void* to, std::int64_t count) const;
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t count) const;

  /// The same on each host that has this very file, and another for a copy or a later version.
  [[nodiscard]] std::string identity() const;
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const Descriptor& descriptor() const { return fd_; }

 private:
  File(std::filesystem::path path, Descriptor fd, std::int64_t size);

  std::filesystem::path path_;
  Descriptor fd_;
  std::int64_t size_;
  std::int64_t flushing_ = 0;  ///< Bytes that the kernel was asked to start writing out.
};

/// The parent, which is "." for a bare name.
std::filesystem::path folder_of(const std::filesystem::path& path);
/// ".<name>.shardline-<suffix>", in the same folder.
std::filesystem::path hidden_beside(const std::filesystem::path& path, std::string_view suffix);
/// Sorted. None if the folder cannot be listed.
std::vector<std::string> names_in(const std::filesystem::path& folder);

/// Puts the folder's list of names on the disk.
void sync_folder(const std::filesystem::path& folder);
/// Makes the folder and its parents, durably.
void make_folders(const std::filesystem::path& folder);
/// Renames atomically and durably.
void move_file(const std::filesystem::path& from, const std::filesystem::path& to);
/// Durably. A file that is absent already is no error.
void remove_file(const std::filesystem::path& path);

/// Writes beside the file, then renames. Readers see the old content or the new.
void replace_file(const std::filesystem::path& typed, const std::function<void(File&)>& write);
/// Removes what a replace_file() of `path` left when it was killed.
void remove_leftovers_of(const std::filesystem::path& path);

}  // namespace shardline
