#include <ATen/Context.h>
#include <fmt/format.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <random>
#include <regex>
#include <set>

#include "helpers/random_program.h"

namespace cleave::test {
namespace {

/// A random program whose variables pass through submodules that do nothing, so that they have names. The oracle is
/// the same program, whole, with submodules that note what they see.
class Tapped {
 public:
  struct Tap {
    std::string name;
    bool is_list;
    bool is_nested;
  };

  explicit Tapped(unsigned seed) : program(random_program(seed)) {
    const std::regex assignment(R"(( *)(v\d+) = (.*))");
    const std::regex draw(R"(( *)(\w+)\.uniform_\(\))");
    std::set<std::string> lists{"out"};
    std::istringstream lines(std::exchange(program.source, ""));
    for (std::string line; std::getline(lines, line);) {
      program.source += line + "\n";
      if (std::smatch parts; std::regex_match(line, parts, draw)) {
        // The oracle runs unoptimised, and would make an unused draw that the original's executor drops.
        program.source += fmt::format("{}out.append({} + 0)\n", parts.str(1), parts.str(2));
      } else if (std::regex_match(line, parts, assignment)) {
        if (parts.str(3).starts_with('[') || lists.contains(parts.str(3))) {
          lists.insert(parts.str(2));
        }
        taps.push_back({fmt::format("t{}", taps.size()), lists.contains(parts.str(2)), parts.length(1) > 2});
        program.source += fmt::format("{0}{1} = self.{2}.forward({1})\n", parts.str(1), parts.str(2), taps.back().name);
      }
    }
  }

  [[nodiscard]] Module module(bool notes) const {
    std::vector<std::pair<std::string, c10::IValue>> children;
    for (const Tap& tap : taps) {
      const c10::TypePtr type = tap.is_list ? c10::TypePtr(c10::ListType::ofTensors()) : c10::TensorType::get();
      const char* copy = tap.is_list ? "[each.clone() for each in x]" : "x.clone()";
      const std::string source = fmt::format("def forward(self, x: {}):\n  {}\n  return x\n", type->annotation_str(),
                                             notes ? fmt::format("self.seen.append({})", copy) : "pass");
      children.emplace_back(tap.name, script(source, {{"seen", c10::impl::GenericList(type)}})._ivalue());
    }
    return program.module(children);
  }

  RandomProgram program;
  std::vector<Tap> taps;
};

struct Wanted {
  std::string tap;  ///< Empty for the result.
  int call = -1;

  [[nodiscard]] std::string name() const { return tap.empty() ? "" : fmt::format("{}#{}", tap, call); }
};

std::vector<Wanted> choose_outputs(const Tapped& tapped, std::mt19937& random) {
  std::vector<Wanted> outputs(1 + (random() % 3));
  for (Wanted& output : outputs) {
    if (const Tapped::Tap& tap = tapped.taps[random() % tapped.taps.size()]; random() % 6 > 0) {
      output = {tap.name, random() % 2 == 0 ? 1 : -1};
    }
  }
  return outputs;
}

Inputs fresh(const Inputs& call) {
  return deep_copy(c10::ivalue::Tuple::create(call)).toTupleRef().elements().vec();
}

/// The outputs as the whole program has them. None if one of them never comes to be, and nothing if it raises.
std::optional<c10::IValue> observe(Module& oracle, const std::vector<Wanted>& outputs, const Inputs& call) {
  const torch::jit::GraphOptimizerEnabledGuard as_written(false);
  for (const Module& child : oracle.children()) {
    child.attr("seen").toList().clear();
  }
  c10::IValue result;
  try {
    result = oracle.forward(fresh(call));
  } catch (const std::exception&) {
    return std::nullopt;
  }
  std::vector<c10::IValue> values;
  for (const Wanted& output : outputs) {
    if (output.tap.empty()) {
      values.push_back(deep_copy(result));
      continue;
    }
    const c10::impl::GenericList seen = oracle.attr(output.tap).toModule().attr("seen").toList();
    if (seen.empty()) {
      return c10::IValue();
    }
    values.push_back(seen.get(output.call == 1 ? 0 : seen.size() - 1));
  }
  return values.size() == 1 ? values[0] : c10::ivalue::Tuple::create(values);
}

/// Compares over three rounds, as state builds up and the executor changes its code.
void expect_outputs(const Tapped& tapped, const std::vector<Wanted>& outputs,
                    const std::function<c10::IValue(const Inputs&)>& run) {
  const at::NoGradGuard no_grad;
  Module oracle = tapped.module(/*notes=*/true);
  int seed = 0;
  for (const std::size_t call : {0, 1, 0, 1, 0, 2}) {
    at::manual_seed(++seed);
    const std::optional<c10::IValue> expected = observe(oracle, outputs, tapped.program.calls[call]);
    if (!expected) {
      return;
    }
    at::manual_seed(seed);
    c10::IValue actual;
    try {
      actual = run(tapped.program.calls[call]);
    } catch (const std::exception& error) {
      ASSERT_NE(std::string(error.what()).find("the model took another path"), std::string::npos) << error.what();
    }
    ASSERT_TRUE(same(*expected, actual)) << "in call " << seed;
  }
}

std::vector<std::string> names_of(const std::vector<Wanted>& outputs) {
  return c10::fmap(outputs, [](const Wanted& each) { return each.name(); });
}

TEST(PruneRandomPrograms, AnyOutputsEqualWhatTheWholeProgramHasThere) {
  for (const unsigned seed : seeds(200)) {
    const Tapped tapped(seed);
    std::mt19937 random(seed);
    const std::vector<Wanted> outputs = choose_outputs(tapped, random);
    SCOPED_TRACE(fmt::format("seed {}, {}\n{}", seed, c10::Join(" ", names_of(outputs)), tapped.program.source));
    EXPECT_NO_THROW({
      Module pruned = prune(tapped.module(/*notes=*/false), names_of(outputs));
      pruned = seed % 3 == 0 ? reloaded(pruned) : pruned;
      expect_outputs(tapped, outputs, [&](const Inputs& call) { return pruned.forward(fresh(call)); });
    });
  }
}

TEST(PruneRandomPrograms, AHeadAndATailEqualTheWholeOrTheCutIsRefused) {
  std::size_t accepted = 0;
  for (const unsigned seed : seeds(200)) {
    const Tapped tapped(seed);
    std::mt19937 random(seed);
    std::vector<std::string> cut;
    for (const Tapped::Tap& tap : tapped.taps) {
      if (!tap.is_nested && (cut.empty() || random() % 4 == 0)) {
        cut.push_back(tap.name);
      }
    }
    cut.erase(cut.begin(), cut.begin() + (cut.size() > 1 ? 1 : 0));
    const std::vector<Wanted> outputs = choose_outputs(tapped, random);
    std::vector<std::string> inputs = cut;
    const std::size_t dropped = seed % 2 == 0 ? 0 : 1;  // Half of the tails must do without x.
    const std::vector<std::string> arguments{"x", "y", "out", "flag", "steps"};
    inputs.insert(inputs.end(), arguments.begin() + static_cast<std::ptrdiff_t>(dropped), arguments.end());
    SCOPED_TRACE(fmt::format("seed {}, from {} to {}\n{}", seed, c10::Join(" ", inputs),
                             c10::Join(" ", names_of(outputs)), tapped.program.source));
    Module head = prune(tapped.module(/*notes=*/false), cut);
    Module tail;
    try {
      tail = prune(tapped.module(/*notes=*/false), names_of(outputs), inputs);
    } catch (const Error& error) {
      EXPECT_TRUE(std::regex_search(error.what(), std::regex("^the outputs need|share memory|are one value")))
          << error.what();
      continue;
    }
    ++accepted;
    tail = seed % 3 == 0 ? reloaded(tail) : tail;
    expect_outputs(tapped, outputs, [&](const Inputs& call) {
      const c10::IValue between = head.forward(fresh(call));
      Inputs given = cut.size() == 1 ? Inputs{between} : between.toTupleRef().elements().vec();
      std::ranges::copy(c10::ArrayRef(fresh(call)).slice(dropped), std::back_inserter(given));
      return tail.forward(given);
    });
  }
  EXPECT_GT(accepted, seeds(200).size() / 2);
}

}  // namespace
}  // namespace cleave::test
