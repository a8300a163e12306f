#include "engine/cli/commands.h"

#include <iostream>

#include "engine/util/failure.h"
#include "engine/util/text.h"
#include "engine/world/job.h"

namespace shardline {
namespace {

struct Command {
  std::string_view name;
  int (*run)(const Arguments&);
  std::string_view purpose;
};

constexpr std::array kCommands{
    Command{"doctor", &doctor_command, "show every rank's device, and test the collectives"},
    Command{"plan", &plan_command, "say whether a model fits, and predict its memory and traffic"},
    Command{"inspect", &inspect_command, "list what a checkpoint or a model's files hold"},
    Command{"verify", &verify_command, "check every byte of a checkpoint"},
    Command{"export", &export_command, "write a checkpoint's weights as .safetensors files"},
};

}  // namespace

int run_command(const Arguments& arguments) {
  const std::string name = arguments.empty() ? "" : arguments.front();
  if (name == "--version") {
    std::cout << "shardline " SHARDLINE_VERSION " for torch " SHARDLINE_TORCH_VERSION "\n";
    return 0;
  }
  if (name.empty() || name == "--help" || name == "-h") {
    std::vector<std::vector<std::string>> rows;
    for (const Command& command : kCommands) {
      rows.push_back({text("  {}", command.name), std::string(command.purpose)});
    }
    std::cout << "usage: shardline COMMAND [--help]\n\n" << table_text(rows);
    return name.empty() ? 2 : 0;
  }
  try {
    const auto* const command = std::ranges::find(kCommands, name, &Command::name);
    if (command == kCommands.end()) {
      throw std::invalid_argument(text("there is no command '{}'; see shardline --help", printable(name)));
    }
    return command->run({arguments.begin() + 1, arguments.end()});
  } catch (const std::invalid_argument& error) {
    std::cerr << "shardline: " << error.what() << "\n";
    return 2;
  } catch (const std::exception&) {
    std::cerr << "shardline: " << Failure::current().message << "\n";
    return 1;
  }
}

}  // namespace shardline
