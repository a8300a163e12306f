#include "engine/util/paths.h"

#include <fcntl.h>
#include <pwd.h>

#include <algorithm>
#include <thread>

#include "engine/util/clock.h"
#include "engine/util/environment.h"
#include "engine/util/files.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

/// Also with one slash, which is what Python's pathlib leaves of the two.
bool is_url(const std::string& name) {
  const std::size_t slash = name.find('/');
  return slash != std::string::npos && slash > 1 && name[slash - 1] == ':' && std::isalpha(name[0]) != 0;
}

/// As in a shell, a name that is no user's stays as it is.
fs::path with_home(const std::string& name) {
  const std::size_t slash = std::min(name.find('/'), name.size());
  const std::string user = name.substr(1, slash - 1);
  std::optional<std::string> home = user.empty() ? process_variable("HOME") : std::nullopt;
  if (!home) {
    const passwd* account = user.empty() ? ::getpwuid(::getuid()) : ::getpwnam(user.c_str());
    if (account != nullptr) home = account->pw_dir;
  }
  if (!home && user.empty()) throw FileError(name, "starts with ~, but HOME is not set. Give the full path.");
  return home ? *home + name.substr(slash) : name;
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

}  // namespace

fs::path target_path(const fs::path& typed) {
  const std::string& name = typed.native();
  if (name.empty()) throw Error("the path is empty.");
  if (name.find('\0') != std::string::npos) throw FileError(typed, "holds a null character.");
  if (name.starts_with("file:///")) return name.substr(name.find(':') + 3);
  if (name.starts_with("file:/") && !name.starts_with("file://")) return name.substr(name.find(':') + 1);
  if (is_url(name)) {
    throw FileError(typed,
                    "is a URL, and shardline reads and writes only file systems. Use a folder that all "
                    "ranks share, and copy it to or from the remote store.");
  }
  return name.starts_with('~') ? with_home(name) : typed;
}

fs::path source_path(const fs::path& typed) {
  if (is_url(typed.native()) && is_present(typed) && !typed.native().starts_with("file:")) return typed;
  fs::path expanded = target_path(typed);
  return !exists_now(expanded) && is_present(typed) ? typed : expanded;
}

bool exists_now(const fs::path& path) {
  if (is_present(path)) return true;
  // Opening a folder makes an NFS client ask the server about it, and forget the names that it
  // remembered as absent if the folder has changed.
  fs::path folder = path.is_absolute() ? "" : ".";
  for (const fs::path& name : path) {
    const Descriptor opened(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    folder /= name;
  }
  return is_present(path);
}

bool poll_until(double seconds, const std::function<bool()>& done) {
  const double start = seconds_now();
  while (!done()) {
    const double waited = seconds_now() - start;
    if (waited >= seconds) return false;
    std::this_thread::sleep_for(std::chrono::duration<double>(std::clamp(waited / 20, 1e-3, 0.1)));
  }
  return true;
}

}  // namespace shardline
