#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <random>

#include "helpers/errors.h"
#include "helpers/random_program.h"
#include "kernels/group.h"

namespace cleave::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double tolerance_of(c10::ScalarType dtype) {
  return dtype == c10::kDouble ? 1e-12 : dtype == c10::kFloat ? 2e-6 : dtype == c10::kHalf ? 2e-3 : 1.6e-2;
}

/// NaN and the infinities must be in the same places. With no tolerance, so must the signs of zeros.
testing::AssertionResult agree(const at::Tensor& expected, const at::Tensor& actual, double tolerance) {
  if (expected.scalar_type() != actual.scalar_type() || expected.sizes() != actual.sizes() ||
      expected.squeeze().strides() != actual.squeeze().strides()) {
    return testing::AssertionFailure() << expected.toString() << expected.sizes() << expected.strides() << " and "
                                       << actual.toString() << actual.sizes() << actual.strides();
  }
  const at::Tensor wanted = expected.to(at::kDouble).flatten();
  const at::Tensor got = actual.to(at::kDouble).flatten();
  at::Tensor wrong = ~at::isclose(got, wanted, tolerance, tolerance, /*equal_nan=*/true);
  wrong = tolerance > 0 ? wrong : wrong | (wanted.eq(0) & wanted.signbit().ne(got.signbit()));
  if (wrong.any().item<bool>()) {
    const at::Tensor first = wrong.nonzero()[0];
    return testing::AssertionFailure() << "element " << first.item() << " is " << got.index({first}).item() << ", not "
                                       << wanted.index({first}).item();
  }
  return testing::AssertionSuccess();
}

/// Returns whether the kernels took the arguments. The oracle is ATen, operator by operator.
bool expect_as_in_aten(const std::string& text, const Arguments& arguments, double tolerance) {
  SCOPED_TRACE(text);
  const FusedKernel kernel(Recipe::parse(text));
  for (const Machine* machine : available_machines()) {
    Arguments given = arguments;
    const std::optional<Tensors> actual = kernel.run_fused(given, *machine);
    if (!actual) {
      return false;
    }
    const Tensors expected = kernel.run_original(arguments);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(agree(expected[i], (*actual)[i], tolerance)) << "output " << i << " on " << machine->name;
    }
  }
  return true;
}

TEST(FusedKernels, EachFunctionFollowsATenOverItsWholeRangeAndAtSpecialValues) {
  const at::Tensor sizes =
      at::cat({at::logspace(-30, 30, 1201, 10, at::kDouble), at::linspace(0, 110, 4001, at::kDouble),
               at::tensor({kInfinity, std::nan("")}, at::kDouble)});
  for (const c10::ScalarType dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
    const at::Tensor x = at::cat({sizes, -sizes}).to(dtype);
    for (const char* op : {"exp t0", "log t0", "tanh t0", "erf t0", "sigmoid t0", "silu t0", "gelu t0 wtanh",
                           "rsqrt t0", "sqrt t0", "mish t0", "elu t0 1 1 1", "softplus t0 1 20",
                           "pow.Tensor_Scalar t0 3", "pow.Tensor_Scalar t0 d1.5", "pow.Scalar 2 t0"}) {
      EXPECT_TRUE(expect_as_in_aten(fmt::format("1;aten::{};return s0", op), {{x}}, tolerance_of(dtype)))
          << op << dtype;
    }
    for (const char* op :
         {"minimum t0 t1", "maximum t0 t1", "pow.Tensor_Tensor t0 t1", "add.Scalar t0 i0 1", "div.Scalar t0 i0"}) {
      const bool is_binary = std::string_view(op).ends_with("t1");
      const Arguments arguments = is_binary ? Arguments{{x, x.roll(7)}} : Arguments{{x}, {3}};
      EXPECT_TRUE(expect_as_in_aten(fmt::format("1;aten::{};return s0", op), arguments, tolerance_of(dtype)))
          << op << dtype;
    }
    for (const char* op :
         {"gt.Scalar t0 d0.11", "eq.Scalar t0 d0.11", "hardtanh t0 0 6", "square t0", "reciprocal t0"}) {
      EXPECT_TRUE(expect_as_in_aten(fmt::format("1;aten::{};return s0", op), {{x}}, 0)) << op << dtype;
    }
    // At infinity, ATen's own paths disagree.
    EXPECT_TRUE(expect_as_in_aten("1;aten::gelu t0 wnone;return s0", {{x.clamp(-6e4, 6e4)}}, tolerance_of(dtype)));
  }
}

TEST(FusedKernels, WhatATenTreatsSpeciallyIsFollowedOrLeftToIt) {
  const auto takes = [](const std::string& op, const Tensors& tensors) {
    return expect_as_in_aten("1;aten::" + op + ";return s0", {tensors}, tolerance_of(tensors.back().scalar_type()));
  };
  for (const c10::ScalarType dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
    const at::Tensor x = normal({33, 40}).to(dtype);
    for (const char* op : {"add.Tensor t0 t1 d-0.3", "sub.Tensor t0 t1 2", "rsub.Tensor t0 t1 d0.5"}) {
      EXPECT_EQ(takes(op, {x, x[1]}), c10::elementSize(dtype) > 2) << op << dtype;
    }
    for (const char* op : {"clamp_min.Tensor t0 t1", "clamp.Tensor t0 None t1", "clamp.Tensor t1 t0 t1"}) {
      EXPECT_TRUE(takes(op, {x, x[1]})) << op << dtype;
    }
    EXPECT_TRUE(takes("clamp.Tensor t0 t1 t2", {x, at::full({}, 0.1234), at::ones({40})})) << dtype;
    EXPECT_EQ(takes("pow.Tensor_Scalar t0 -2", {x * 300}), dtype != at::kHalf);
    EXPECT_TRUE(takes("pow.Scalar 2 t0", {x.t()}));
    EXPECT_TRUE(takes("mul.Tensor t0 t1", {at::full({40}, 2, at::kByte).view(at::kBool), x}));
    EXPECT_TRUE(takes("mul.Tensor t0 t1", {x[0].gt(0).expand({33, 40}), x}));
    EXPECT_FALSE(takes("mul.Tensor t0 t1", {x.select(1, 0).gt(0).expand({40, 33}), x.t()}));
  }
  const at::Tensor rows = normal({4, 4097});
  rows.select(1, 0).fill_(3000);
  EXPECT_TRUE(takes("layer_norm t0 [4097] None None d1e-05 True", {rows}));
}

TEST(FusedKernels, SmallResultsKeepTheirDigitsAndZerosTheirSigns) {
  const at::Tensor small = at::cat({at::logspace(-30, 1, 500), -at::logspace(-30, 1.9, 500), -at::zeros({1})});
  for (const char* op : {"exp", "log", "tanh", "erf", "sigmoid", "silu"}) {
    const bool is_log = std::string_view(op) == "log";
    const at::Tensor x = is_log ? at::cat({at::logspace(-45, 38, 5000), at::linspace(0.5, 2, 5000)}) : small;
    const FusedKernel kernel(Recipe::parse(fmt::format("1;aten::{} t0;return s0", op)));
    const at::Tensor exact = kernel.run_original({{x.to(at::kDouble)}})[0];
    for (const Machine* machine : available_machines()) {
      const at::Tensor actual = kernel({{x}}, *machine)[0];
      EXPECT_TRUE(at::allclose(actual.to(at::kDouble), exact, 5e-7, 0)) << op << " on " << machine->name;
      EXPECT_TRUE(at::equal(actual.signbit(), exact.signbit())) << op << " on " << machine->name;
    }
  }
}

/// Draws expressions whose operators are all correctly rounded, so that the kernels must match ATen bit for bit.
class RandomExpression {
 public:
  explicit RandomExpression(unsigned seed) : random_(seed) {
    const std::vector<std::vector<std::int64_t>> shapes{{5},          {3, 7},      {1100},    {2, 3, 300},
                                                        {4, 6, 7, 7}, {70, 1, 48}, {130, 257}};
    const std::vector<std::int64_t>& shape = shapes[below(shapes.size())];
    const std::array dtypes{at::kFloat, at::kDouble, at::kBFloat16, at::kHalf};
    for (std::size_t i = 0; i < 3; ++i) {
      arguments.tensors.push_back(tensor(shape, dtypes[below(4) == 0 ? below(4) : seed % 4], /*is_whole=*/i == 0));
    }
    std::vector<std::string> steps{"aten::sub.Tensor t0 t1 1", "aten::mul.Tensor t2 s0", "aten::add.Scalar s1 f0 1"};
    const std::size_t count = 4 + below(8);
    std::vector<std::size_t> outputs;
    while (steps.size() < count) {
      add_step(steps);
      if (below(4) == 0 || steps.size() >= count) {
        outputs.push_back(steps.size() - 1);
      }
    }
    text = fmt::format("1;{};return s{}", fmt::join(steps, ";"), fmt::join(outputs, " s"));
  }

  std::string text;
  Arguments arguments{{}, {}, {0.25}};

 private:
  std::size_t below(std::size_t limit) { return random_() % limit; }

  at::Tensor tensor(std::vector<std::int64_t> shape, c10::ScalarType dtype, bool is_whole) {
    for (std::int64_t& size : shape) {
      size = is_whole || below(3) > 0 ? size : 1;
    }
    shape.erase(shape.begin(), shape.begin() + (is_whole || below(3) > 0 ? 0 : below(shape.size() + 1)));
    at::Tensor x = normal(shape, static_cast<int>(below(1000)));
    for (const double special : {0.0, -0.0, kInfinity, -kInfinity, std::nan(""), 6e4, 1e-7}) {
      if (x.numel() > 4) {
        x.view(-1)[below(x.numel())].fill_(special);
      }
    }
    x = x.to(dtype);
    const std::size_t layout = x.dim() == 0 ? 0 : below(6);
    if (layout == 1) {
      return x.transpose(0, -1).contiguous().transpose(0, -1);
    }
    if (layout == 2) {
      return at::stack({x, x}, -1).select(-1, 1);
    }
    return layout == 3 ? at::cat({x, x}, -1).narrow(-1, 1, x.size(-1)) : x;
  }

  void add_step(std::vector<std::string>& steps) {
    const std::string last = fmt::format("s{}", steps.size() - 1);
    const std::string other = below(2) == 0 ? fmt::format("t{}", below(3)) : fmt::format("s{}", below(3));
    const std::string pair = below(2) == 0 ? last + " " + other : other + " " + last;
    const std::vector<std::string> forms{
        "add.Tensor " + pair + " 1",
        "sub.Tensor " + pair + " 1",
        "mul.Tensor " + pair,
        "div.Tensor " + pair,
        "mul.Scalar " + last + " d0.3",
        "rsub.Scalar " + last + " 2 1",
        "neg " + last,
        "abs " + last,
        "relu " + last,
        "clamp " + last + " d-0.5 d0.75",
        "pow.Tensor_Scalar " + last + " 2",
        "mul.Tensor " + last + " " + last,
        fmt::format("to.dtype {} {} False True None", last, std::array{5, 6, 7, 15}[below(4)])};
    if (below(6) > 0) {
      steps.push_back("aten::" + forms[below(forms.size())]);
      return;
    }
    steps.push_back(fmt::format("aten::{}.Tensor {}", std::array{"lt", "le", "gt", "ge", "eq", "ne"}[below(6)], pair));
    steps.push_back(fmt::format("aten::where.self s{} {}", steps.size() - 1, pair));
  }

  std::mt19937 random_;
};

TEST(FusedKernels, RandomArithmeticEqualsATenBitForBitOnEachInstructionSet) {
  std::size_t taken = 0;
  for (const unsigned seed : seeds(400)) {
    const RandomExpression expression(seed);
    SCOPED_TRACE("seed " + std::to_string(seed));
    taken += expect_as_in_aten(expression.text, expression.arguments, 0) ? 1 : 0;
  }
  EXPECT_EQ(taken, seeds(400).size());
}

TEST(FusedKernels, NormPatternsFollowATen) {
  for (const c10::ScalarType dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
    for (const std::int64_t width : {3, 96, 770, 9000}) {
      const at::Tensor x = (normal({5, 6, width}) + 3).to(dtype);
      const auto factors = [&](std::int64_t size, int seed) { return normal({size}, seed).to(dtype); };
      const double tolerance = (width == 3 ? 50 : 5) * tolerance_of(dtype);
      const auto check = [&](const std::string& steps, const Tensors& tensors) {
        EXPECT_TRUE(expect_as_in_aten(fmt::format(fmt::runtime("1;" + steps), width), {tensors}, tolerance))
            << dtype << width;
      };
      check("aten::layer_norm t0 [{}] None None d1e-05 True;aten::sigmoid s0;aten::mul.Tensor t0 s1;return s2", {x});
      check("aten::layer_norm t0 [{}] t1 t2 d1e-05 True;aten::sigmoid s0;aten::mul.Tensor s1 t0;return s2",
            {x, factors(width, 1), factors(width, 2)});
      check("aten::add.Tensor t0 t1 1;aten::layer_norm s0 [{}] t2 None d1e-05 True;return s0 s1",
            {x, x.flip(0), factors(width, 1)});
      check("aten::add_.Tensor t0 t1 1;aten::layer_norm s0 [6,{}] None None d1e-05 True;return s1", {x, x.flip(0)});
      check("aten::group_norm t0 2 t1 t2 d1e-05 True;aten::silu s0;return s1", {x, factors(6, 1), factors(6, 2)});
      check("aten::group_norm t0 3 None None d1e-05 True;aten::sigmoid s0;aten::mul.Tensor s0 s1;return s2", {x});
    }
  }
}

TEST(FusedKernels, WhatTheyLackRunsTheOriginalOperators) {
  const FusedKernel kernel(Recipe::parse("1;aten::add_.Tensor t0 t1 1;aten::relu s0;return s1"));
  const at::Tensor integers = at::arange(-2, 3);
  EXPECT_TRUE(at::equal(kernel({{integers, integers}})[0], (integers * 2).relu()));
  EXPECT_TRUE(at::equal(integers, at::arange(-2, 3)));
  EXPECT_EQ(kernel({{at::empty({0, 3}), at::empty({3})}})[0].sizes(), (c10::IntArrayRef{0, 3}));
  EXPECT_TRUE(fails_with<c10::Error>([&] { kernel({{normal({3}), normal({2, 3})}}); }, {"broadcast"}));
  EXPECT_TRUE(fails_with<c10::Error>([&] { kernel({{normal({3}), normal({4})}}); }, {"must match"}));
  EXPECT_TRUE(kernel({{normal({3}), normal({3}).requires_grad_()}})[0].requires_grad());
}

TEST(FusedKernels, OnlyATensorThatNothingElseSeesIsOverwritten) {
  const FusedKernel kernel(Recipe::parse("1;aten::neg t0;aten::mul.Tensor s0 t0;return s0 s1"));
  Arguments alone{{at::ones({300})}};
  const void* memory = alone.tensors[0].data_ptr();
  const Tensors outputs = kernel(std::move(alone));
  EXPECT_EQ(outputs[1].data_ptr(), memory);
  EXPECT_TRUE(at::equal(outputs[0], -at::ones({300})) && at::equal(outputs[1], outputs[0]));

  std::vector<float> callers(300, 1);
  const at::Tensor base = at::ones({300});
  for (const bool is_view : {false, true}) {
    Arguments shared{{is_view ? base.view({300}) : at::from_blob(callers.data(), {300})}};
    kernel(std::move(shared));
  }
  EXPECT_EQ(callers[0] + base.sum().item<float>(), 301);
}

TEST(FusedKernels, ARecipeSurvivesItsTextAndADamagedOneIsRefused) {
  const std::string text =
      "1;aten::clamp t0 d-inf d0.1;aten::layer_norm s0 [2,3] None t1 d1e-05 True;aten::gelu s1 wtanh;return s2";
  EXPECT_EQ(Recipe::parse(text).text(), text);
  for (const char* damaged : {"", "1;return s0", "1;aten::relu s0;return s0", "1;aten::relu t-1;return s0",
                              "1;aten::relu t0;return t0", "1;aten::sort t0;return s0", "1;aten::relu.x t0;return s0",
                              "1;aten::mul.Scalar t0 d;return s0", "1;aten::mul.Scalar t0 d1e999;return s0"}) {
    EXPECT_TRUE(fails_with([&] { FusedKernel(Recipe::parse(damaged)); }, {"fuse the original"})) << damaged;
  }
  EXPECT_TRUE(fails_with([] { Recipe::parse("2;aten::relu t0;return s0"); }, {"format 2", "upgrade"}));
}

}  // namespace
}  // namespace cleave::test
