// The `shardline` command. Each subcommand returns an exit status, or throws.
#pragma once

#include <string>
#include <vector>

namespace shardline {

using Arguments = std::vector<std::string>;

int run_command(const Arguments& arguments);

int doctor_command(const Arguments& arguments);
int plan_command(const Arguments& arguments);
int inspect_command(const Arguments& arguments);
int verify_command(const Arguments& arguments);
int export_command(const Arguments& arguments);

}  // namespace shardline
