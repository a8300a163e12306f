#include "engine/cli/dry_run.h"

#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "engine/util/environment.h"
#include "engine/util/text.h"
#include "shardline/errors.h"

namespace shardline {

void plan_by_dry_run(const std::string& request) {
  // The working folder leaves the path, since a model's folder may hold Python files. In its place comes the
  // package of the build tree.
  constexpr const char* kProgram = R"(
import sys
sys.path[:] = [each for each in sys.path if each] + [sys.argv[1]]
try:
    from shardline._planning.command import main
except ImportError as error:
    sys.exit(f"shardline: --model and --tokens need the Python package and transformers ({error}). "
             "Run: pip install '.[transformers]' peft")
sys.exit(main(sys.argv[2]))
)";
  const std::filesystem::path build =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  const std::filesystem::path of_build = build / "venv/bin/python";
  const std::string python = process_variable("SHARDLINE_PYTHON")
                                 .value_or(std::filesystem::exists(of_build) ? of_build.string() : "python3");
  ::execlp(python.c_str(), python.c_str(), "-c", kProgram, (build / "python").c_str(), request.c_str(),
           nullptr);
  throw Error(
      text("--model and --tokens need Python, and {} did not start: {}. Name one in SHARDLINE_PYTHON.",
           printable(python), std::strerror(errno)));
}

}  // namespace shardline
