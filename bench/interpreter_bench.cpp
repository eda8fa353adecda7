// Times the kernels of chains beside loops that the compiler made for each from the same vector functions. The first
// two run as machine code, and the others are interpreted. There is one thread, and the memory is already mapped.

#include <ATen/ops/randn.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>

#include "kernels/isa/functions.h"
#include "kernels/lowering.h"
#include "kernels/machine.h"

namespace cleave::CPU_CAPABILITY {
namespace {

using Streams = std::array<float*, 4>;  // The result, then the inputs.

template <class Chain>
[[gnu::flatten]] void run_compiled(const Streams& data, std::int64_t count, const Chain& chain) {
  const auto [result, x, y, z] = data;
  for (std::int64_t at = 0; at < count; at += Floats::size()) {
    chain(Floats::loadu(x + at), Floats::loadu(y + at), Floats::loadu(z + at)).store(result + at);
  }
}

template <class Call>
double seconds_of(std::int64_t repeats, const Call& call) {
  const auto start = std::chrono::steady_clock::now();
  for (std::int64_t i = 0; i < repeats; ++i) {
    call();
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

template <class Chain>
void compare(const Machine& machine, const char* name, const char* recipe, const Chain& chain) {
  constexpr std::int64_t kMost = 16 << 20;
  const Expression expression = lower(Recipe::parse(recipe)).value_or(Expression());
  const Code code = compile(expression, std::vector<TensorType>(3, {c10::kFloat})).value_or(Code());
  std::vector<double> constants;
  constants.reserve(code.constants.size());
  for (const Code::Constant& constant : code.constants) {
    constants.push_back(expression.numbers[expression.terms[constant.term].input].literal.value_or(0));
  }
  static const at::Tensor memory = at::randn({4, kMost + 4096 + 256});
  Streams data{};
  std::ranges::generate(data, [row = 0]() mutable { return memory[row++].data_ptr<float>(); });
  std::vector<char*> streams(code.streams.size());
  for (std::size_t i = 0; i < code.streams.size(); ++i) {
    streams[i] = reinterpret_cast<char*>(data[i == 0 ? 0 : 1 + code.streams[i].tensor]);
  }
  const std::vector<std::int64_t> strides(2 * streams.size(), sizeof(float));

  fmt::print("| {} |", name);
  for (const std::int64_t count : {std::int64_t{48} << 10, std::int64_t{1} << 20, kMost}) {
    const auto interpreted = [&] { machine.run(code, constants.data(), {streams.data(), strides.data(), count, 1}); };
    std::array<double, 9> ratios{};
    for (double& ratio : ratios) {
      ratio =
          seconds_of(kMost / count, [&] { run_compiled(data, count, chain); }) / seconds_of(kMost / count, interpreted);
    }
    std::ranges::sort(ratios);
    fmt::print(" {:.2f} |", ratios[ratios.size() / 2]);
  }
  fmt::print("\n");
}

void compare_all(const Machine& machine) {
  fmt::print("| the kernels' speed over compiled loops, on {} | 192 KiB | 4 MiB | 64 MiB |\n", machine.name);
  compare(machine, "x y + z", "1;aten::mul t0 t1;aten::add s0 t2 1;return s1",
          [](Floats x, Floats y, Floats z) { return (x * y) + z; });
  compare(machine, "hard swish", "1;aten::add t0 3 1;aten::clamp s0 0 6;aten::mul t0 s1;aten::div s2 6;return s3",
          [](Floats x, Floats /*y*/, Floats /*z*/) {
            return x * at::vec::clamp(x + Floats(3), Floats(0), Floats(6)) / Floats(6);
          });
  compare(machine, "Llama's gate", "1;aten::silu t0;aten::mul s0 t1;return s1",
          [](Floats x, Floats y, Floats /*z*/) { return x / one_plus_exp(x.neg()) * y; });
  compare(machine, "GPT-2's gelu",
          "1;aten::mul t0 d0.5;aten::pow t0 3;aten::mul s1 d0.044715;aten::add t0 s2 1;aten::mul s3 d0.7978;"
          "aten::tanh s4;aten::add s5 1 1;aten::mul s0 s6;return s7",
          [](Floats x, Floats /*y*/, Floats /*z*/) {
            return x * Floats(0.5F) * (tanh((x + (x * x * x * Floats(0.044715F))) * Floats(0.7978F)) + Floats(1));
          });
}

}  // namespace
}  // namespace cleave::CPU_CAPABILITY

int main() try {
  const std::vector<const cleave::Machine*> machines = cleave::available_machines();
  cleave::CPU_CAPABILITY::compare_all(*machines.at(CLEAVE_MACHINE));
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
