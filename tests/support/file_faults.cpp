#include "tests/support/file_faults.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>

namespace {

std::atomic armed = FileFault::none;
std::atomic remaining = 0;
std::atomic locks_work = true;
std::atomic sockets_signal = false;
std::atomic sigpipes = 0;

void signal_if_socket(int fd) {
  struct stat status{};
  if (!sockets_signal || ::fstat(fd, &status) != 0 || !S_ISSOCK(status.st_mode)) return;
  ++sigpipes;
  ::raise(SIGPIPE);
}

/// A full disk stays full, but still lets files be removed.
bool fails(bool needs_room) {
  if (armed == FileFault::none || remaining-- > 0) return false;
  if (armed == FileFault::kill) ::raise(SIGKILL);
  errno = ENOSPC;
  return needs_room;
}

int call(bool needs_room, long number, auto... arguments) {
  return fails(needs_room) ? -1 : static_cast<int>(::syscall(number, arguments...));
}

}  // namespace

void arm_file_fault(FileFault fault, int countdown) {
  remaining = countdown;
  armed = fault;
}

void disable_file_locks() { locks_work = false; }

void raise_sigpipe_at_socket_writes() { sockets_signal = true; }

int sigpipes_raised() { return sigpipes; }

bool file_fault_fired() { return remaining < 0; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ssize_t writev(int fd, const iovec* parts, int count) {
  signal_if_socket(fd);
  return ::syscall(SYS_writev, fd, parts, count);
}

ssize_t write(int fd, const void* data, size_t size) {
  signal_if_socket(fd);
  struct stat status{};
  if (armed == FileFault::none || fd <= STDERR_FILENO || ::fstat(fd, &status) != 0 ||
      !S_ISREG(status.st_mode)) {
    return ::syscall(SYS_write, fd, data, size);
  }
  // The write before the fault is a short one, so that the fault also comes in the middle of a tensor.
  return call(true, SYS_write, fd, data, remaining == 1 && size > 1 ? size / 2 : size);
}

int flock(int fd, int operation) noexcept {
  errno = ENOSYS;
  return locks_work ? static_cast<int>(::syscall(SYS_flock, fd, operation)) : -1;
}

int fsync(int fd) { return call(true, SYS_fsync, fd); }
int mkdir(const char* path, mode_t mode) noexcept { return call(true, SYS_mkdirat, AT_FDCWD, path, mode); }
int rename(const char* from, const char* to) noexcept {
  return call(true, SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
}
int unlink(const char* path) noexcept { return call(false, SYS_unlinkat, AT_FDCWD, path, 0); }
int rmdir(const char* path) noexcept { return call(false, SYS_unlinkat, AT_FDCWD, path, AT_REMOVEDIR); }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
