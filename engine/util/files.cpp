#include "engine/util/files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <system_error>

#include "engine/util/paths.h"
#include "engine/util/progress_line.h"
#include "engine/util/text.h"

namespace shardline {

namespace fs = std::filesystem;

FileError::FileError(const fs::path& path, std::string_view problem)
    : Error(printable(text("{} {}", path.string(), problem))) {}

FileError FileError::from_errno(const fs::path& path, std::string_view action) {
  return {path, text("cannot be {}: {}.", action, std::generic_category().message(errno))};
}

File::File(fs::path path, Descriptor fd, std::int64_t size)
    : path_(std::move(path)), fd_(std::move(fd)), size_(size) {}

File File::create(const fs::path& path) {
  Descriptor fd(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!fd) throw FileError::from_errno(path, "created");
  return {path, std::move(fd), 0};
}

File File::open(const fs::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (std::error_code ignored; !fd && errno == ENOENT) {
    throw FileError(path,
                    fs::is_symlink(path, ignored) ? "is a link to a file that is missing." : "is missing.");
  }
  struct stat status{};
  if (!fd || ::fstat(fd.get(), &status) != 0) throw FileError::from_errno(path, "opened");
  if (!S_ISREG(status.st_mode)) throw FileError(path, "is not a regular file.");
  return {path, std::move(fd), status.st_size};
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the file
void File::take_mode_of(const fs::path& other) {
  // Some file systems have no permissions, and refuse this.
  if (struct stat status{}; ::stat(other.c_str(), &status) == 0 && S_ISREG(status.st_mode))
    ::fchmod(fd_.get(), status.st_mode & 0777);
}

void File::append(std::string_view bytes) {
  constexpr std::int64_t kFlushEvery = 8 << 20;
  while (!bytes.empty()) {
    const ssize_t count = ::write(fd_.get(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw FileError::from_errno(path_, "written");
    bytes.remove_prefix(count);
    size_ += count;
    ProgressLine::advance(count);
  }
  // The disk works while the next bytes are prepared. Errors wait for commit().
  if (size_ - flushing_ < kFlushEvery) return;
  ::sync_file_range(fd_.get(), flushing_, size_ - flushing_, SYNC_FILE_RANGE_WRITE);
  flushing_ = size_;
}

void File::commit() {
  if (::fsync(fd_.get()) != 0 || ::close(fd_.release()) != 0) throw FileError::from_errno(path_, "written");
}

void File::read(std::int64_t offset, void* to, std::int64_t count) const {
  for (std::int64_t done = 0; done < count;) {
    const ssize_t got = ::pread(fd_.get(), static_cast<char*>(to) + done, count - done, offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) throw FileError::from_errno(path_, "read");
    if (got == 0) throw FileError(path_, "is damaged: it is cut short.");
    done += got;
    ProgressLine::advance(got);
  }
}

std::string File::read(std::int64_t offset, std::int64_t count) const {
  std::string bytes(count, '\0');
  read(offset, bytes.data(), count);
  return bytes;
}

std::string File::identity() const {
  struct stat status{};
  if (::fstat(fd_.get(), &status) != 0) throw FileError::from_errno(path_, "read");
  return text("{} {} {}.{} {}.{}", status.st_ino, status.st_size, status.st_mtim.tv_sec,
              status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

fs::path folder_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

fs::path hidden_beside(const fs::path& path, std::string_view suffix) {
  return folder_of(path) / text(".{}.shardline-{}", path.filename().string().substr(0, 200), suffix);
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names);
  return names;
}

void sync_folder(const fs::path& folder) {
  const Descriptor fd(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems cannot flush a folder, and commit its changes at once instead.
  if (!fd || (::fsync(fd.get()) != 0 && errno != EINVAL)) throw FileError::from_errno(folder, "flushed");
}

void make_folders(const fs::path& folder) {
  std::error_code error;
  if (fs::is_directory(folder, error)) return;
  if (folder.has_relative_path()) make_folders(folder_of(folder));
  if (::mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) throw FileError::from_errno(folder, "created");
  if (!fs::is_directory(folder, error)) throw FileError(folder, "exists and is not a folder.");
  sync_folder(folder_of(folder));
}

void move_file(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) throw FileError::from_errno(to, "replaced");
  sync_folder(folder_of(to));
}

void remove_file(const fs::path& path) {
  if (::unlink(path.c_str()) == 0) return sync_folder(folder_of(path));
  if (errno != ENOENT) throw FileError::from_errno(path, "removed");
}

void replace_file(const fs::path& typed, const std::function<void(File&)>& write) {
  const fs::path path = target_path(typed);
  if (!path.has_filename()) throw FileError(path, "is not the name of a file.");
  make_folders(folder_of(path));
  const fs::path temporary = hidden_beside(path, random_token());
  File file = File::create(temporary);
  try {
    file.take_mode_of(path);
    write(file);
    file.commit();
    move_file(temporary, path);
  } catch (...) {
    ::unlink(temporary.c_str());
    throw;
  }
}

void remove_leftovers_of(const fs::path& path) {
  const std::string prefix = hidden_beside(path, "").filename();
  for (const std::string& name : names_in(folder_of(path))) {
    if (name.starts_with(prefix) && is_token(name.substr(prefix.size())))
      ::unlink((folder_of(path) / name).c_str());
  }
}

}  // namespace shardline
