// Text from a file or a folder, cut into windows.
#pragma once

#include <fmt/format.h>
#include <torch/data/datasets/base.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

/// Every rank holds all of the text.
constexpr std::uintmax_t kLargestCorpus = std::uintmax_t{1} << 30;
/// One window in this many is held out.
constexpr std::int64_t kHeldOutEvery = 20;

/// Files in the order of their names, so that all ranks read the same text.
inline std::vector<std::filesystem::path> files_under(const std::filesystem::path& path) {
  namespace fs = std::filesystem;
  if (!fs::exists(path)) {
    throw std::invalid_argument(fmt::format("--data {} does not exist", path.string()));
  }
  if (fs::is_regular_file(path)) return {path};
  if (!fs::is_directory(path)) {
    throw std::invalid_argument(fmt::format("--data {} is no file or folder", path.string()));
  }
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(path); entry != fs::end(entry); ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

/// Uses no tensors, so it may run before the ranks are forked.
inline std::string read_text(const std::filesystem::path& path, std::int64_t window,
                             std::int64_t windows_per_step) {
  const auto refuse = [&](const std::string& problem) {
    return std::invalid_argument("--data " + path.string() + " " + problem);
  };
  const auto files = files_under(path);
  std::uintmax_t total = 0;
  for (const auto& file : files) total += std::filesystem::file_size(file);
  if (total > kLargestCorpus) throw refuse("is over this example's limit of 1 GiB");
  std::string bytes;
  for (const auto& file : files) {
    std::ifstream stream(file, std::ios::binary);
    if (!stream) throw refuse("holds a file that cannot be read: " + file.string());
    bytes.append(std::istreambuf_iterator<char>(stream), {});
  }
  if (bytes.empty()) throw refuse("is empty");
  const std::int64_t needed = (windows_per_step + windows_per_step / (kHeldOutEvery - 1) + 2) * window;
  if (std::ssize(bytes) < needed) {
    throw refuse(fmt::format("is too short: it has {} bytes, and this --batch and --context need {}",
                             bytes.size(), needed));
  }
  return bytes;
}

class Corpus : public torch::data::datasets::BatchDataset<Corpus, torch::Tensor> {
 public:
  Corpus(std::string text, std::int64_t window) {
    const auto bytes = torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte);
    const auto windows = bytes.unfold(0, window, window);
    const auto held_out = torch::arange(windows.size(0)).remainder(kHeldOutEvery) == 0;
    training_ = windows.index({~held_out});
    held_out_ = windows.index({held_out});
  }

  torch::Tensor get_batch(torch::ArrayRef<std::size_t> indices) override {
    return training_.index_select(0,
                                  torch::tensor(std::vector<std::int64_t>(indices.begin(), indices.end())));
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return training_.size(0); }

  /// Up to `count` windows that training never sees, from all over the text.
  [[nodiscard]] torch::Tensor held_out(std::int64_t count) const {
    return held_out_.slice(0, 0, std::nullopt, (held_out_.size(0) + count - 1) / count);
  }

 private:
  torch::Tensor training_;
  torch::Tensor held_out_;
};
