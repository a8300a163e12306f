#pragma once

namespace shardline {

/// Tries what engine/internals assumes of torch, on a few numbers on the CPU. Throws Error, with the
/// assumption that fails and the versions to use.
void check_torch();
/// Does so once in a process, unless this version of torch is one that the tests have run on.
void check_untested_torch();

}  // namespace shardline
