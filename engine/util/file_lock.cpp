#include "engine/util/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "engine/util/files.h"
#include "engine/util/paths.h"
#include "engine/util/text.h"

namespace shardline {
namespace {

/// NFS grants an exclusive lock only on a file that is open for writing.
constexpr int kLockable = O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;

bool try_lock(const Descriptor& file, int kind) {
  return ::flock(file.get(), kind | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

}  // namespace

WriterLock::WriterLock(const std::filesystem::path& target, double patience)
    : path_(hidden_beside(target, "lock")) {
  const bool locked = poll_until(patience, [&] {
    fd_ = Descriptor(::open(path_.c_str(), kLockable | O_CREAT, 0666));
    if (!fd_) throw FileError::from_errno(path_, "created");
    // The last holder may have removed the file between the open and the lock.
    struct stat held{};
    struct stat named{};
    return try_lock(fd_, LOCK_EX) && ::fstat(fd_.get(), &held) == 0 && ::lstat(path_.c_str(), &named) == 0 &&
           held.st_ino == named.st_ino;
  });
  if (locked) return;
  throw FileError(target, text("is being written by another job, which has not finished in {:.0f} s. Give "
                               "each job a folder of its own, or try again.",
                               patience));
}

WriterLock::~WriterLock() {
  ::unlink(path_.c_str());
  ::flock(fd_.get(), LOCK_UN);  // closing is not enough if a forked child has the descriptor too
}

bool lock_for_reading(const Descriptor& file) {
  struct stat status{};
  return try_lock(file, LOCK_SH) && ::fstat(file.get(), &status) == 0 && status.st_nlink > 0;
}

std::optional<Descriptor> lock_for_removal(const std::filesystem::path& path) {
  Descriptor file(::open(path.c_str(), kLockable));
  if (file && !try_lock(file, LOCK_EX)) return std::nullopt;
  return file;
}

}  // namespace shardline
