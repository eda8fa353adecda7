#include <ATen/ATen.h>

#include <random>

#include "helpers/random_program.h"
#include "kernels/lowering.h"
#include "kernels/machine.h"
#include "kernels/native/loop.h"

namespace cleave::test {
namespace {

constexpr std::int64_t kElements = 300;

/// Random instructions on up to ten streams and eighteen other slots, so that each register is used, and memory too.
class RandomCode {
 public:
  explicit RandomCode(unsigned seed) : random_(seed) {
    const std::size_t streams = 2 + below(9);
    code.outputs = 1 + below(streams / 2);
    for (std::size_t stream = 0; stream < streams; ++stream) {
      const std::size_t kind = below(2) == 0 ? 0 : below(stream < code.outputs ? 3 : 4);
      code.streams.push_back({std::array{at::kFloat, at::kBFloat16, at::kHalf, at::kBool}.at(kind)});
      if (stream >= code.outputs) {
        inputs.push_back(values().to(code.streams.back().dtype));
      }
    }
    code.slots = streams + 1 + below(13 + 10 - streams);
    for (std::size_t slot = streams; slot < code.slots; ++slot) {
      if (slot == streams || below(2) == 0) {
        code.constants.push_back({0, at::kFloat, static_cast<std::uint8_t>(slot)});
        constants.push_back(below(4) == 0 ? 0 : (static_cast<double>(below(64)) / 8) - 4);
        readable_.push_back(slot);
      } else {
        temporaries_.push_back(slot);
      }
    }
    for (std::size_t output = 0; output < code.outputs; ++output) {
      for (std::size_t stream = code.outputs; stream < streams; ++stream) {
        add_access(Opcode::kLoad, stream);
        add_operations();
      }
      add_access(Opcode::kStore, output);
      add_operations();
    }
  }

  Code code;
  std::vector<double> constants;
  std::vector<at::Tensor> inputs;

 private:
  std::size_t below(std::size_t limit) { return random_() % limit; }

  at::Tensor values() {
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    const at::Tensor x = normal({kElements}, static_cast<int>(below(1000))) * 3;
    for (const float special : {0.0F, -0.0F, 1.0F, kInfinity, -kInfinity, std::nanf(""), 3.4e38F, 1e-40F}) {
      x.slice(0, static_cast<std::int64_t>(below(20)), kElements, static_cast<std::int64_t>(20 + below(20)))
          .fill_(special);
    }
    return x;
  }

  void add(Opcode opcode, std::size_t first, std::size_t second = 0) {
    code.instructions.push_back({opcode, static_cast<std::uint8_t>(first), static_cast<std::uint8_t>(second)});
  }

  /// `Opcode` lists the loads and the stores for float, bfloat16, half and bool after the plain one.
  void add_access(Opcode plain, std::size_t stream) {
    const c10::ScalarType dtype = code.streams[stream].dtype;
    const int variant = dtype == at::kFloat ? 0 : dtype == at::kBFloat16 ? 2 : dtype == at::kHalf ? 3 : 4;
    add(static_cast<Opcode>(static_cast<int>(plain) + variant), stream);
    if (plain == Opcode::kLoad && dtype == at::kFloat) {
      readable_.push_back(stream);
    }
  }

  void add_operations() {
    using enum Opcode;
    constexpr std::array kCheap{kLoad,       kRoundBFloat16,
                                kRoundHalf,  kAdd,
                                kSub,        kSubFrom,
                                kMul,        kDiv,
                                kDivInto,    kAddScaled,
                                kMinimum,    kMaximum,
                                kAtLeast,    kAtMost,
                                kClamp,      kEq,
                                kNe,         kLt,
                                kLe,         kGt,
                                kGe,         kWhere,
                                kNonZero,    kNeg,
                                kAbs,        kSquare,
                                kReciprocal, kSqrt,
                                kRsqrt,      kRelu,
                                kHardSwish,  kHardSigmoid,
                                kLoadAdd,    kLoadSub,
                                kLoadMul,    kAddMul,
                                kMulAdd,     kMulMul,
                                kAddAdd,     kBetween};
    for (std::size_t left = below(4); left > 0; --left) {
      const std::size_t first = readable_[below(readable_.size())];
      const std::size_t second = readable_[below(readable_.size())];
      add(kCheap.at(below(kCheap.size())), first, second);
      if (!temporaries_.empty() && below(2) == 0) {
        readable_.push_back(temporaries_[below(temporaries_.size())]);
        add(kStore, readable_.back());
      }
    }
  }

  std::mt19937 random_;
  std::vector<std::size_t> readable_;
  std::vector<std::size_t> temporaries_;
};

/// The bits of all outputs as floats, with one pattern for each NaN.
at::Tensor bits_from(const RandomCode& random, const Machine& machine) {
  std::vector<at::Tensor> outputs;
  std::vector<char*> data;
  std::vector<std::int64_t> strides(2 * random.code.streams.size());
  for (std::size_t stream = 0; stream < random.code.streams.size(); ++stream) {
    const at::Tensor tensor = stream < random.code.outputs
                                  ? outputs.emplace_back(at::zeros({kElements}, random.code.streams[stream].dtype))
                                  : random.inputs[stream - random.code.outputs];
    data.push_back(static_cast<char*>(tensor.data_ptr()));
    strides[stream] = tensor.element_size();
  }
  machine.run(random.code, random.constants.data(), {data.data(), strides.data(), kElements, 1});
  const at::Tensor all = at::cat(c10::fmap(outputs, [](const at::Tensor& each) { return each.to(at::kFloat); }));
  return all.view(at::kInt).masked_fill(all.isnan(), -1);
}

TEST(NativeLoops, RandomCodeGivesTheInterpretersBits) {
  if (available_machines().size() == 1) {
    GTEST_SKIP() << "this processor lacks AVX2";
  }
  const Machine& machine = *available_machines().back();
  for (const unsigned seed : seeds(2000)) {
    RandomCode random(seed);
    const at::Tensor interpreted = bits_from(random, machine);
    random.code.loop = native::Loop::of(random.code);
    ASSERT_TRUE(random.code.loop) << "seed " << seed;
    ASSERT_TRUE(at::equal(bits_from(random, machine), interpreted)) << "seed " << seed;
  }
}

TEST(NativeLoops, OnlyChainsOfCheapOperatorsOnFloatsGetOne) {
  if (available_machines().size() == 1) {
    GTEST_SKIP() << "this processor lacks AVX2";
  }
  const auto has_loop = [](const std::string& op, c10::ScalarType dtype) {
    const Recipe recipe = Recipe::parse("1;aten::mul.Tensor t0 t0;aten::" + op + " s0;return s1");
    return compile(lower(recipe).value_or(Expression()), std::vector<TensorType>{{dtype}}).value_or(Code()).loop !=
           nullptr;
  };
  EXPECT_TRUE(has_loop("sqrt", at::kFloat) && has_loop("sqrt", at::kBFloat16) && has_loop("sqrt", at::kHalf));
  EXPECT_FALSE(has_loop("sqrt", at::kDouble) || has_loop("exp", at::kFloat));
}

}  // namespace
}  // namespace cleave::test
