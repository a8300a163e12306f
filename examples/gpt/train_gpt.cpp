// Trains a byte-level GPT on several ranks. Try: train_gpt --ranks 2
#include <fmt/format.h>
#include <shardline/shardline.h>
#include <torch/data/dataloader.h>
#include <torch/optim/adamw.h>

#include <cinttypes>
#include <cstdio>
#include <numbers>

#include "corpus.h"
#include "progress.h"
#include "settings.h"

namespace {

using Engine = shardline::ShardedEngine<Gpt>;

constexpr std::int64_t kProfiledSteps = 10;
constexpr std::int64_t kHeldOutWindows = 256;

/// A linear warm-up, then a cosine down to a tenth.
double learning_rate(const Settings& s, std::int64_t step) {
  const double done = static_cast<double>(step + 1) / static_cast<double>(s.steps);
  return s.lr * std::min(done / 0.05, 0.55 + 0.45 * std::cos(std::numbers::pi * done));
}

double held_out_loss(Engine& engine, const Corpus& corpus, std::int64_t batch) {
  const torch::NoGradGuard no_grad;
  const auto windows = corpus.held_out(kHeldOutWindows);
  double total = 0;
  for (const auto& part : windows.split(batch)) {
    total += engine.forward(part).item<double>() * static_cast<double>(part.size(0));
  }
  return total / static_cast<double>(windows.size(0));
}

std::string size_text(std::int64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  const int power = static_cast<int>(std::log10(bytes)) / 3;
  return fmt::format("{:.1f} {}B", static_cast<double>(bytes) / std::pow(1000, power), "kMGTPE"[power - 1]);
}

void print_memory(const Engine& engine, const Gpt& model, const Settings& s) {
  std::int64_t count = 0;
  for (const auto& parameter : model.parameters()) count += parameter.numel();
  const shardline::Memory held = engine.memory();
  std::cout << fmt::format(
      "memory per rank for {} parameters: {} and {} of scratch{}; unsharded it would be {}\n", count,
      size_text(held.total - held.scratch), size_text(held.scratch),
      held.host > 0 ? fmt::format(", with {} offloaded", size_text(held.host)) : "",
      size_text(shardline::estimate(count, {.stage = 0, .precision = s.engine.precision}).total));
}

void print_sample(Gpt& model) {
  std::string sample = model.generate("\n", 240);
  std::ranges::replace_if(sample, [](unsigned char c) { return c != '\n' && std::isprint(c) == 0; }, '?');
  std::cout << "--- sample ---" << sample << "\n--------------\n";
}

void write_reports(const shardline::Profile& profile, const std::filesystem::path& folder) {
  profile.write_trace(folder / "trace.json");
  profile.write_html(folder / "profile.html");
  const std::string table = profile.summary().table();
  if (!(std::ofstream(folder / "summary.txt") << table).flush()) {
    throw std::runtime_error(fmt::format("cannot write in {}", folder.string()));
  }
  std::cout << table;
}

int train(const Settings& s, const Corpus& corpus) {
  const auto world = shardline::World::from_environment(s.world);
  const bool speaks = world.rank() == 0;
  if (corpus.size() < s.batch * world.size()) {
    throw std::invalid_argument(
        fmt::format("--data {} is too short for one step on {} ranks", s.data, world.size()));
  }
  const auto seed = static_cast<std::uint64_t>(s.seed - 1);
  torch::manual_seed(seed);
  const auto model = std::make_shared<Gpt>(s.size);
  Engine engine(model, torch::optim::AdamW(model->parameters(), s.lr), world, s.engine);

  std::int64_t step = 0;
  std::uint64_t consumed = 0;
  if (!s.checkpoint.empty() &&
      world.any(std::filesystem::exists(std::filesystem::path(s.checkpoint) / "manifest.json"))) {
    const std::string position = engine.load(s.checkpoint);
    constexpr const char* kPosition = R"({"step": %)" SCNd64 R"(, "consumed": %)" SCNu64;
    if (std::sscanf(position.c_str(), kPosition, &step, &consumed) != 2) {
      throw std::invalid_argument(fmt::format("--checkpoint {} was not saved by train_gpt", s.checkpoint));
    }
    if (speaks) std::cout << fmt::format("resumed at step {}\n", step);
  }
  if (speaks)
    std::cout << fmt::format("training on {} rank(s), rank 0 on {}\n", world.size(), world.device().str());
  const double loss_before = speaks ? held_out_loss(engine, corpus, s.batch) : 0;

  const auto loader = torch::data::make_data_loader(
      corpus,
      shardline::DistributedSampler(corpus.size().value_or(0), world, {.seed = seed, .consumed = consumed}),
      s.batch);
  auto batch = loader->begin();
  Progress progress(step, s.steps, s.batch * s.size.context * world.size());
  bool stopping = false;
  const auto train_until = [&](std::int64_t last) {
    for (; step < last && !stopping; ++batch) {
      if (batch == loader->end()) batch = loader->begin();
      engine.optimizer().param_groups().front().options().set_lr(learning_rate(s, step));
      const torch::Tensor loss = engine.forward(*batch);
      engine.backward(loss);
      engine.step();

      ++step;
      consumed += batch->size(0) * world.size();
      if (speaks) progress.update(step, loss);
      if (s.checkpoint.empty()) continue;
      const std::string position = fmt::format(R"({{"step": {}, "consumed": {}}})", step, consumed);
      stopping = engine.save_if_preempted(s.checkpoint, position);
      if (!stopping && (step % s.save_every == 0 || step == s.steps)) engine.save(s.checkpoint, position);
    }
  };
  train_until(s.profile.empty() ? s.steps : s.steps - kProfiledSteps);
  if (!s.profile.empty() && !stopping) {
    const shardline::Profile profile = engine.profile([&] { train_until(s.steps); });
    if (speaks) write_reports(profile, s.profile);
  }

  if (!speaks) return 0;
  if (stopping) {
    std::cout << fmt::format("\nstopped and saved at step {}; the same command goes on from there\n", step);
    return 0;
  }
  print_memory(engine, *model, s);
  print_sample(*model);
  std::cout << fmt::format("held-out loss {:.4f} -> {:.4f}\n", loss_before,
                           held_out_loss(engine, corpus, s.batch));
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const auto settings = parse_settings({argv + 1, argv + argc});
    if (!settings) return 0;
    // Checked before the ranks start, so that a mistake is reported once.
    const std::string bytes =
        read_text(settings->data, settings->size.context + 1, settings->batch * settings->ranks);
    return shardline::launch(static_cast<int>(settings->ranks),
                             [&] { return train(*settings, Corpus(bytes, settings->size.context + 1)); });
  } catch (const std::exception& error) {
    std::cerr << "train_gpt: " << error.what() << "\n";
    return 2;
  }
}
