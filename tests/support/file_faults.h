#pragma once

#include <cstdint>

/// Makes the process's file operation number `countdown`, counted from now in all threads, go wrong.
/// The test program defines those functions of the C library itself, so the engine needs no hooks for this.
enum class FileFault : std::uint8_t { none, kill, full_disk };
void arm_file_fault(FileFault fault, int countdown);
bool file_fault_fired();

/// From now on this process is on a file system without locks, such as Lustre without -o flock.
void disable_file_locks();

/// From now on write() and writev() on a socket raise SIGPIPE in their thread, as if the peer had gone.
/// They still succeed.
void raise_sigpipe_at_socket_writes();
int sigpipes_raised();
