#include "engine/cli/commands.h"

int main(int argc, char** argv) { return shardline::run_command({argv + 1, argv + argc}); }
