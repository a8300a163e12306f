#include "engine/util/files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <system_error>

#include "engine/util/text.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

fs::path folder_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

std::string temporary_prefix(const fs::path& path) {
  return "." + path.filename().string().substr(0, 200) + ".shardline-";
}

}  // namespace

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

File File::open(const fs::path& path, bool follow_link) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | (follow_link ? 0 : O_NOFOLLOW)));
  if (!fd && errno == ENOENT) throw FileError(path, "is missing.");
  if (!fd && errno == ELOOP) {
    throw FileError(path, "is a symbolic link, which may lead out of the folder. Copy the file itself.");
  }
  struct stat status{};
  if (!fd || ::fstat(fd.get(), &status) != 0) throw FileError::from_errno(path, "opened");
  if (!S_ISREG(status.st_mode)) throw FileError(path, "is not a regular file.");
  return {path, std::move(fd), status.st_size};
}

void File::append(std::string_view bytes) {
  constexpr std::int64_t kFlushEvery = 8 << 20;
  while (!bytes.empty()) {
    const ssize_t count = ::write(fd_.get(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw FileError::from_errno(path_, "written");
    bytes.remove_prefix(count);
    size_ += count;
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
  }
}

std::string File::read(std::int64_t offset, std::int64_t count) const {
  std::string bytes(count, '\0');
  read(offset, bytes.data(), count);
  return bytes;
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

void replace_file(const fs::path& path, const std::function<void(File&)>& write) {
  if (!path.has_filename()) throw FileError(path, "is not the name of a file.");
  make_folders(folder_of(path));
  const fs::path temporary = folder_of(path) / (temporary_prefix(path) + random_token());
  File file = File::create(temporary);
  try {
    write(file);
    file.commit();
    move_file(temporary, path);
  } catch (...) {
    ::unlink(temporary.c_str());
    throw;
  }
}

void remove_leftovers_of(const fs::path& path) {
  const std::string prefix = temporary_prefix(path);
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder_of(path), ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(prefix) && is_token(name.substr(prefix.size()))) ::unlink(entry.path().c_str());
  }
}

}  // namespace shardline
