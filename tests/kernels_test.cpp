#include <torch/torch.h>

#include <random>

#include "engine/backend/backends.h"
#include "engine/world/job.h"
#include "kernels/gemm_layout.h"
#include "kernels/math.h"
#include "tests/support/ranks.h"

namespace {

using namespace shardline;
using namespace shardline::kernels;
using torch::Tensor;

template <class Ours, class Theirs>
void expect_same_conversions() {
  const auto same = [](float a, float b) {
    return bits_as<int>(a) == bits_as<int>(b) || (std::isnan(a) && std::isnan(b));
  };
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const float value = widen(static_cast<Ours>(bits));
    ASSERT_TRUE(same(value, Theirs(static_cast<std::uint16_t>(bits), Theirs::from_bits()))) << bits;
    // The value itself, the tie with its neighbour, and both sides of that tie.
    const float tie = value / 2 + widen(static_cast<Ours>(bits + 1)) / 2;
    for (const float x :
         {value, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie), value * 1.0004F}) {
      ASSERT_TRUE(same(widen(narrow<Ours>(x)), Theirs(x))) << x;
    }
  }
}

TEST(Formats, ConvertAsLibTorchDoes) {
  expect_same_conversions<BFloat16, c10::BFloat16>();
  expect_same_conversions<Half, c10::Half>();
}

TEST(Formats, ARemainderRestoresTheMasterAndNeverChangesAWrittenWeight) {
  std::mt19937 random(1);
  for (int i = 0; i < 300'000; ++i) {
    const auto bits = static_cast<std::uint32_t>(i % 3 == 0 ? (random() & 0xffff0000) | 0x8000 : random());
    BFloat16 working{};
    std::int16_t rest = 0;
    split(bits_as<float>(bits), working, rest);
    if (std::isnormal(widen(working))) {
      ASSERT_NEAR(bits_as<std::uint32_t>(join(working, rest)), bits, (bits & 0xffff) == 0x8000 ? 1 : 0);
    }
    const auto written = static_cast<BFloat16>(i % 0x7f81);  // from zero to infinity
    ASSERT_EQ(narrow<BFloat16>(join(written, rest)), written);
  }
}

TEST(GemmLayout, GivesTheWeightGradientUnderColumnMajorRules) {
  on_ranks(1, On::native, [](const World&) {
    const Tensor input = torch::randn({5, 3});
    const Tensor grad_output = torch::randn({5, 7});
    const Tensor result = torch::zeros({7, 3});
    const GemmLayout l = weight_gradient_layout(5, 3, 7);
    const float* a = input.data_ptr<float>();
    const float* b = grad_output.data_ptr<float>();
    ASSERT_GE(l.lda, l.transpose_a ? l.k : l.m);
    ASSERT_GE(l.ldb, l.transpose_b ? l.n : l.k);
    for (std::int64_t at = 0; at < l.m * l.n * l.k; ++at) {
      const std::int64_t i = at % l.m;
      const std::int64_t j = at / l.m % l.n;
      const std::int64_t k = at / l.m / l.n;
      result.data_ptr<float>()[i + j * l.ldc] +=
          a[l.transpose_a ? k + i * l.lda : i + k * l.lda] * b[l.transpose_b ? j + k * l.ldb : k + j * l.ldb];
    }
    EXPECT_TRUE(result.allclose(grad_output.t().mm(input), 1e-5, 1e-5));
  });
}

/// These run the kernels of the rank's device, so in the GPU check they are the CUDA ones.
class DeviceKernels : public testing::TestWithParam<DType> {
 protected:
  static void run(const std::function<void(Kernels&, const at::TensorOptions&)>& body) {
    on_ranks(1, On::native, [&](const World& world) {
      body(*world.job()->backend->make_kernels(world.device(), world.rank()),
           at::TensorOptions(world.device()).dtype(scalar_type(GetParam())));
    });
  }
};
INSTANTIATE_TEST_SUITE_P(, DeviceKernels, testing::Values(DType::f32, DType::f64, DType::bf16, DType::f16),
                         [](const auto& info) {
                           return std::string(c10::toString(scalar_type(info.param)));
                         });

TEST_P(DeviceKernels, PackCopiesOrAddsAtAnyAlignmentAndZeroesThePadding) {
  run([](Kernels& kernels, const at::TensorOptions& options) {
    for (const std::int64_t count : {0, 1, 7, 8, 1001, 300'003}) {
      for (const int shift : {0, 1}) {
        const Tensor from = torch::randn({count + shift}, options).slice(0, shift);
        const Tensor to = torch::ones({count + 14}, options);
        const View target = View::of(to).part(0, count + 13);
        kernels.pack(target, View::of(from), false);
        kernels.pack(target, View::of(from), true);
        EXPECT_TRUE(to.equal(torch::cat({2 * from, torch::zeros({13}, options), torch::ones({1}, options)})))
            << count;
      }
    }
  });
}

TEST_P(DeviceKernels, PackManyTakesMoreTensorsThanOneLaunchOfAnySizeAndDtype) {
  run([](Kernels& kernels, const at::TensorOptions& options) {
    std::vector<shardline::PackOperands> all;
    std::vector<Tensor> expected;
    for (std::int64_t i = 0; i < 150; ++i) {
      const at::TensorOptions own = i % 10 == 0 ? options.dtype(torch::kDouble) : options;
      const Tensor from = torch::randn({i * i + i % 3}, own).slice(0, i % 3);
      all.push_back({View::of(torch::ones({i * i + 3}, own)), View::of(from), i % 2 == 0});
      expected.push_back(torch::cat({i % 2 == 0 ? from + 1 : from, torch::zeros({3}, own)}));
    }
    kernels.pack_many(all);
    for (std::size_t i = 0; i < all.size(); ++i) EXPECT_TRUE(all[i].to.tensor().equal(expected[i])) << i;
  });
}

TEST_P(DeviceKernels, AccumulateSumsWideAndTakesEachParametersNorms) {
  run([](Kernels& kernels, const at::TensorOptions& options) {
    constexpr std::int64_t kCount = 1'200'008;
    constexpr std::int64_t kFirst = 40;  // elements of the first of two parameters
    const c10::ScalarType wide = scalar_type(wide_of(GetParam()));
    std::vector<Interval> tiles{{0, kFirst}};
    while (tiles.back().end < kCount)
      tiles.push_back({tiles.back().end, std::min(tiles.back().end + kTile, kCount)});
    const View tile_norms = kernels.allocate(DType::f64, 3 * std::ssize(tiles));
    const View norms = kernels.allocate(DType::f64, 6);
    for (int count = 1; count <= 5; ++count) {
      const Tensor others = torch::randn({count, kCount}, options);
      const Tensor own = torch::randn({kCount}, options);
      const Tensor shard = torch::randn({kCount}, options.dtype(wide));
      const bool add = count % 2 == 0;
      const Tensor expected =
          count * (others.slice(0, 0, -1).sum(0, false, wide) + own) + shard * static_cast<int>(add);
      kernels.accumulate(
          {View::of(shard), add ? 1 : 0, kernels.uploaded(tiles), tile_norms},
          {count, count - 1, View::of(own), View::of(others), kCount, static_cast<double>(count)});
      kernels.fold(tile_norms, kernels.uploaded(std::vector<Interval>{{0, 1}, {1, std::ssize(tiles)}}),
                   norms);
      EXPECT_TRUE(shard.allclose(expected, 1e-5, 1e-4));
      for (const int p : {0, 1}) {
        const Tensor part = expected.split_with_sizes({kFirst, kCount - kFirst})[p].to(torch::kDouble).abs();
        EXPECT_TRUE(norms.tensor().view({3, 2}).select(1, p).allclose(
            torch::stack({part.square().sum(), part.sum(), part.max()}), 1e-5));
      }
    }
  });
}

TEST_P(DeviceKernels, MasterWeightsSurviveBeingSplitAndJoined) {
  if (residual_size_of(GetParam()) == 0) GTEST_SKIP() << "these weights are their own masters";
  run([](Kernels& kernels, const at::TensorOptions& options) {
    const Tensor master = torch::randn({1001}, options.dtype(torch::kFloat));
    const Tensor joined = torch::empty_like(master);
    const View weights = kernels.allocate(GetParam(), 1001);
    const View residual = kernels.allocate(DType::f32, 1001);
    kernels.split_master(View::of(master), weights, residual);
    kernels.join_master(weights, residual, View::of(joined));
    EXPECT_TRUE(weights.tensor().equal(master.to(options.dtype())));
    EXPECT_TRUE(joined.allclose(master, 2e-7, 0));
  });
}

TEST_P(DeviceKernels, WeightGradientMatchesAten) {
  run([](Kernels& kernels, const at::TensorOptions& options) {
    const Tensor input = torch::randn({33, 40}, options);
    const Tensor grad_output = torch::randn({33, 21}, options);
    const Tensor to = torch::full({21, 40}, NAN, options);
    for (const bool add : {false, true}) kernels.weight_gradient(View::of(to), grad_output, input, add);
    const Tensor expected = 2 * grad_output.to(torch::kDouble).t().mm(input.to(torch::kDouble));
    EXPECT_LT(((to - expected).norm() / expected.norm()).item<double>(),
              size_of(GetParam()) == 2 ? 1e-2 : 1e-5);
  });
}

/// Three steps on a shard of three parameters, of which the second is unused. Returns the weights.
Tensor three_updates(Kernels& kernels, DType dtype, const Hyper& hyper, int moments) {
  constexpr std::int64_t kCount = 200'000;
  const c10::Device device = kernels.device();
  torch::manual_seed(0);
  const Tensor weights = torch::randn({kCount}).to(device, scalar_type(dtype));
  const auto wide = [&](bool needed) { return needed ? kernels.zeros(wide_of(dtype), kCount) : View(); };
  UpdateOperands update{View::of(weights),
                        wide(residual_size_of(dtype) > 0),
                        {},
                        wide(moments > 0),
                        wide(moments > 1),
                        kernels.uploaded(std::vector<Segment>{{8, 0}, {1000, 1}, {kCount, 2}}),
                        kernels.uploaded(std::vector<Coefficients<double>>(3))};
  const View control = kernels.uploaded(std::vector<Control>(1));
  const auto doubles = [&](const std::vector<double>& values) {
    return kernels.uploaded(values).as(DType::f64);
  };
  const View factors = doubles({1, 1, 0.5});
  const DecideOperands decide{control, doubles({8, 0, 4}), factors, doubles({1}), 2, 1, false};
  const CoefficientOperands coefficients{control,
                                         factors,
                                         kernels.uploaded(std::vector{hyper}),
                                         kernels.uploaded(std::vector{0, -1, 0}),
                                         kernels.zeros(DType::f64, 3),
                                         update.coefficients};
  for (int step = 0; step < 3; ++step) {
    update.gradients = View::of(torch::randn({kCount}).to(device, scalar_type(wide_of(dtype))));
    kernels.decide(decide);
    kernels.coefficients(coefficients);
    kernels.update(update);
  }
  return weights.to(c10::kCPU, torch::kDouble);
}

TEST_P(DeviceKernels, UpdateMatchesTheCpuInDouble) {
  run([](Kernels& kernels, const at::TensorOptions&) {
    const auto cpu = cpu_backend()->make_kernels(c10::kCPU, 0);
    const std::array hypers{Hyper{.lr = 0.1, .weight_decay = 0.1},
                            Hyper{.lr = 0.1, .momentum = 0.9, .nesterov = true, .maximize = true},
                            Hyper{.algorithm = Algorithm::adamw,
                                  .lr = 0.1,
                                  .weight_decay = 0.1,
                                  .beta1 = 0.9,
                                  .beta2 = 0.99,
                                  .eps = 0.1}};
    for (int moments = 0; moments < 3; ++moments) {
      const Tensor result = three_updates(kernels, GetParam(), hypers.at(moments), moments);
      const double tolerance = size_of(GetParam()) == 2 ? 1e-2 : 1e-5;
      EXPECT_TRUE(
          result.allclose(three_updates(*cpu, DType::f64, hypers.at(moments), moments), tolerance, tolerance))
          << moments;
      const Tensor same_dtype = three_updates(*cpu, GetParam(), hypers.at(moments), moments);
      EXPECT_LT(((result - same_dtype).abs() > 1e-5).to(torch::kDouble).mean().item<double>(), 1e-3)
          << moments;
    }
  });
}

/// Twenty steps of a shard with small state, whose second parameter is unused. Returns all that they write.
std::vector<Tensor> small_updates(Kernels& kernels, DType dtype, int moments) {
  constexpr std::int64_t kCount = 1031 * kBlock;
  torch::manual_seed(0);
  const auto random = [&](DType type) {
    return View::of(torch::randn({kCount}).to(kernels.device(), scalar_type(type)));
  };
  const auto moment = [&](bool needed) {
    return needed ? kernels.zeros(DType::byte, moment_bytes(dtype, kCount, true)) : View();
  };
  UpdateOperands update{
      random(dtype),
      kernels.zeros(DType::byte, kCount * residual_size_of(dtype, true)),
      {},
      moment(moments > 0),
      moment(moments > 1),
      kernels.uploaded(std::vector<Segment>{{kBlock, 0, 5 * kBlock}, {3 * kBlock, 1}, {kCount, 0}}),
      {},
      true};
  for (std::uint32_t step = 0; step < 20; ++step) {
    update.gradients = random(DType::bf16);
    update.coefficients = kernels.uploaded(std::vector<Coefficients<double>>{
        {1, 0, 1, 0.01, 0.9, 0.1, 0.99, 0.01, 1, 1e-3, 0, 1, true, step}, {}});
    kernels.update(update);
  }
  std::vector<Tensor> written{update.weights.tensor().cpu()};
  for (const View& view : {update.residual, update.first, update.second}) {
    if (view.count > 0) written.push_back(view.tensor().cpu());
  }
  return written;
}

TEST_P(DeviceKernels, SmallUpdateMatchesTheCpu) {
  if (GetParam() == DType::f64) GTEST_SKIP() << "the engine refuses this";
  run([](Kernels& kernels, const at::TensorOptions&) {
    for (int moments = 0; moments < 3; ++moments) {
      const auto ours = small_updates(kernels, GetParam(), moments);
      const auto expected = small_updates(*cpu_backend()->make_kernels(c10::kCPU, 0), GetParam(), moments);
      // A fused multiply and add may differ in its last bit, and now and then that changes a code.
      EXPECT_LT((ours[0] - expected[0]).abs().to(torch::kFloat).mean().item<float>(), 1e-5) << moments;
      for (std::size_t i = ours.size() - moments; i < ours.size(); ++i)
        EXPECT_LT(ours[i].ne(expected[i]).to(torch::kFloat).mean().item<float>(), 1e-2) << moments;
    }
  });
}

}  // namespace
