#pragma once

#include <shardline/options.h>
#include <shardline/world.h>

#include "engine/cli/flags.h"
#include "examples/gpt/gpt.h"

struct Settings {
  std::string data = TORCH_HEADERS;
  GptSize size;
  std::int64_t batch = 8;
  std::int64_t steps = 800;
  double lr = 3e-3;
  std::int64_t ranks = 1;
  std::string checkpoint;
  std::int64_t save_every = 200;
  std::string profile;
  shardline::WorldOptions world;
  shardline::Options engine{.max_grad_norm = 1.0};
};

/// Nothing after --help. Throws std::invalid_argument.
inline std::optional<Settings> parse_settings(const std::vector<std::string>& arguments) {
  Settings s;
  std::int64_t stage = s.engine.stage;
  std::string precision = "fp32";
  std::string overlap = "backward";
  shardline::Flags flags("train_gpt", "Trains a GPT on the bytes of any text.");
  flags.add("--data", s.data, "a file or a folder")
      .add("--layers", s.size.layers, 1, 1024, "transformer blocks")
      .add("--width", s.size.width, 1, 65536, "features of each token")
      .add("--heads", s.size.heads, 1, 1024, "attention heads")
      .add("--context", s.size.context, 1, 1 << 20, "bytes in a window")
      .add("--batch", s.batch, 1, 1 << 20, "windows for each rank and step")
      .add("--steps", s.steps, 1, 1'000'000'000, "steps of the whole run")
      .add("--lr", s.lr, "peak learning rate")
      .add("--stage", stage, 1, 2, "1 shards optimizer state, and 2 gradients too")
      .add("--precision", precision, "fp32, bf16 or fp16")
      .add("--overlap", overlap, "none, backward or full")
      .add("--ranks", s.ranks, 1, 1024, "local ranks to start where there is no launcher")
      .add("--devices", s.world.devices, "cpu, or a list of GPUs such as 1,2,3")
      .add("--share-devices", s.world.share_devices, "allow several ranks on one GPU")
      .add("--checkpoint", s.checkpoint, "a folder to save in, also on SIGTERM, and to resume from")
      .add("--save-every", s.save_every, 1, 1'000'000'000, "steps between checkpoints")
      .add("--profile", s.profile, "a folder for the summary, trace and page of the last steps");
  if (!flags.parse(arguments)) return std::nullopt;
  if (s.size.width % s.size.heads != 0) throw std::invalid_argument("--width must be a multiple of --heads");
  s.engine.stage = static_cast<int>(stage);
  s.engine.precision = shardline::parse_precision(precision);
  s.engine.overlap = shardline::parse_overlap(overlap);
  return s;
}
