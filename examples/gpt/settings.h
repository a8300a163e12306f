#pragma once

#include <shardline/options.h>
#include <shardline/world.h>

#include "gpt.h"
#include "options.h"

struct Settings {
  std::string data = TORCH_HEADERS;
  GptSize size;
  std::int64_t batch = 8;
  std::int64_t steps = 800;
  double lr = 3e-3;
  std::int64_t ranks = 1;
  std::int64_t seed = 1;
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
  std::int64_t state_bits = s.engine.state_bits;
  std::int64_t gradient_bits = s.engine.gradient_bits;
  std::string precision = "fp32";
  std::string overlap = "backward";
  std::string offload = "none";
  const std::vector options{
      text_option("--data", s.data, "a file or a folder"),
      count_option("--layers", s.size.layers, 1024, "transformer blocks"),
      count_option("--width", s.size.width, 65536, "features of each token"),
      count_option("--heads", s.size.heads, 1024, "attention heads"),
      count_option("--context", s.size.context, 1 << 20, "bytes in a window"),
      count_option("--batch", s.batch, 1 << 20, "windows for each rank and step"),
      count_option("--steps", s.steps, 1'000'000'000, "steps of the whole run"),
      positive_option("--lr", s.lr, "peak learning rate"),
      count_option("--stage", stage, 3, "1 shards optimizer state, 2 gradients too, and 3 also weights"),
      text_option("--offload", offload, "none, optimizer or all: what a GPU keeps in host memory"),
      text_option("--precision", precision, "fp32, bf16 or fp16"),
      count_option("--state-bits", state_bits, 32, "8 or 32, for the optimizer's moments"),
      count_option("--gradient-bits", gradient_bits, 32, "16 or 32, for the shards of the gradients"),
      count_option("--seed", s.seed, 1'000'000'000, "chooses the first weights and the order of the text"),
      text_option("--overlap", overlap, "none, backward or full"),
      count_option("--ranks", s.ranks, 1024, "local ranks to start where there is no launcher"),
      text_option("--devices", s.world.devices, "cpu, or a list of GPUs such as 1,2,3"),
      switch_option("--share-devices", s.world.share_devices, "allow several ranks on one GPU"),
      text_option("--checkpoint", s.checkpoint, "a folder to save in, also on SIGTERM, and to resume from"),
      count_option("--save-every", s.save_every, 1'000'000'000, "steps between checkpoints"),
      text_option("--profile", s.profile, "a folder for the summary, trace and page of the last steps"),
  };
  if (!apply_options(options, arguments)) {
    fmt::print("usage: train_gpt [options]\n\nTrains a GPT on the bytes of any text.\n\n");
    for (const Option& option : options) fmt::print("  {:17}{}\n", option.name, option.help);
    return std::nullopt;
  }
  if (s.size.width % s.size.heads != 0) throw std::invalid_argument("--width must be a multiple of --heads");
  s.engine.stage = static_cast<int>(stage);
  s.engine.state_bits = static_cast<int>(state_bits);
  s.engine.gradient_bits = static_cast<int>(gradient_bits);
  s.engine.precision = shardline::parse_precision(precision);
  s.engine.overlap = shardline::parse_overlap(overlap);
  s.engine.offload = shardline::parse_offload(offload);
  return s;
}
