// A GPT over bytes. Apart from shardline::Linear, it is plain LibTorch.
#pragma once

#include <shardline/linear.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/normalization.h>

#include <string>

struct GptSize {
  std::int64_t layers = 4;
  std::int64_t width = 128;
  std::int64_t heads = 4;
  std::int64_t context = 64;
};

constexpr std::int64_t kVocabulary = 256;

class Block : public torch::nn::Module {
 public:
  explicit Block(const GptSize& size)
      : heads_(size.heads),
        norm1_(register_module("norm1", torch::nn::LayerNorm(std::vector{size.width}))),
        qkv_(register_module("qkv", shardline::Linear(size.width, 3 * size.width))),
        out_(register_module("out", shardline::Linear(size.width, size.width))),
        norm2_(register_module("norm2", torch::nn::LayerNorm(std::vector{size.width}))),
        up_(register_module("up", shardline::Linear(size.width, 4 * size.width))),
        down_(register_module("down", shardline::Linear(4 * size.width, size.width))) {}

  torch::Tensor forward(torch::Tensor x) {
    auto qkv = qkv_(norm1_(x)).unflatten(-1, {3, heads_, -1}).permute({2, 0, 3, 1, 4});
    // Most CPUs only emulate 16-bit attention, slowly.
    if (qkv.is_cpu()) qkv = qkv.to(torch::kFloat);
    const auto parts = qkv.unbind();
    const auto attended = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0, true);
    x = x + out_(attended.transpose(1, 2).flatten(2).to(x.dtype()));
    return x + down_(torch::gelu(up_(norm2_(x))));
  }

 private:
  std::int64_t heads_;
  torch::nn::LayerNorm norm1_;
  shardline::Linear qkv_, out_;
  torch::nn::LayerNorm norm2_;
  shardline::Linear up_, down_;
};

class Gpt : public torch::nn::Module {
 public:
  explicit Gpt(const GptSize& size)
      : context_(size.context),
        tokens_(register_module("tokens", torch::nn::Embedding(kVocabulary, size.width))),
        positions_(register_module("positions", torch::nn::Embedding(size.context, size.width))),
        blocks_(register_module("blocks", torch::nn::ModuleList())),
        norm_(register_module("norm", torch::nn::LayerNorm(std::vector{size.width}))),
        head_(register_module("head", shardline::Linear(size.width, kVocabulary))) {
    for (std::int64_t layer = 0; layer < size.layers; ++layer) {
      blocks_->push_back(std::make_shared<Block>(size));
    }
    for (const auto& table : {tokens_, positions_}) table->weight.detach().mul_(0.1);
  }

  /// The mean loss of predicting each byte of `windows` from those before it.
  torch::Tensor forward(const torch::Tensor& windows) {
    const auto ids = windows.to(torch::kLong);
    return torch::cross_entropy_loss(logits(ids.slice(1, 0, -1)).flatten(0, 1), ids.slice(1, 1).flatten());
  }

  std::string generate(std::string text, int count) {
    const torch::NoGradGuard no_grad;
    for (int i = 0; i < count; ++i) {
      const std::vector<std::uint8_t> recent(text.end() - std::min(std::ssize(text), context_), text.end());
      const auto ids = torch::tensor(recent).to(tokens_->weight.device(), torch::kLong).unsqueeze(0);
      text += static_cast<char>((logits(ids)[0][-1] / 0.7).softmax(0).multinomial(1).item<int>());
    }
    return text;
  }

 private:
  torch::Tensor logits(const torch::Tensor& ids) {
    auto x = tokens_(ids) + positions_->weight.slice(0, 0, ids.size(1));
    for (const auto& block : *blocks_) x = block->as<Block>()->forward(x);
    return head_(norm_(x)).to(torch::kFloat);
  }

  std::int64_t context_;
  torch::nn::Embedding tokens_, positions_;
  torch::nn::ModuleList blocks_;
  torch::nn::LayerNorm norm_;
  shardline::Linear head_;
};
