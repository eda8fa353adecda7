// Makes each of a model's five most frequent operators unsupported in turn. The split must equal the original on
// three calls, and that operator must never run on the device that lacks it.
//
// usage: check_support MODEL.pt INPUTS.pt [LIBRARY]

#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <iostream>

#include "api/planning.h"
#include "cli/compare.h"
#include "frontend/binding.h"
#include "frontend/inputs.h"
#include "helpers/operator_watch.h"
#include "support/text.h"

namespace {

using namespace cleave;
using test::OperatorWatch;

std::vector<std::string> most_frequent(const jit::Module& module) {
  std::map<std::string, int> counts;
  for (const Task& task : analyze_methods(module, {"forward"}).graph.tasks) {
    counts[task.op] += task.kind == TaskKind::kCompute ? 1 : 0;
  }
  std::vector<std::string> ops;
  for (const auto& [op, count] : counts) {
    if (count > 0) {
      ops.push_back(op);
    }
  }
  std::ranges::stable_sort(ops, std::greater{}, [&](const std::string& op) { return counts[op]; });
  ops.resize(std::min<std::size_t>(ops.size(), 5));
  return ops;
}

bool check(const std::string& path, const std::string& inputs) {
  const at::NoGradGuard no_grad;
  jit::Module model = load(path);
  Inputs example = bind_example(model, "forward", read_inputs(inputs));
  example.erase(example.begin());
  const c10::IValue expected = model.forward(example);
  bool passed = true;
  std::cout << path;
  for (const std::string& op : most_frequent(model)) {
    jit::Module result = split(model, example,
                               {.devices = {{.device = "sim:0", .unsupported_ops = {op}}, device("cpu")},
                                .strategy = "capability",
                                .allows_single_node_partition = true});
    const OperatorWatch watch;
    for (int call = 0; call < 3; ++call) {
      cli::compare(expected, result.forward(example), {1e-4, 1e-4}, "the result without " + op);
    }
    // Transfers are calls of `to`, so the watch cannot tell them from the model's own.
    const bool kept_away =
        !OperatorWatch::counts().empty() && (op == "aten::to" || !OperatorWatch::counts().contains(op));
    std::cout << ", " << op << " " << count_of(plan_of(result).value_or(Plan()).stages.size(), "stage")
              << (kept_away ? "" : " FAILED");
    passed = passed && kept_away;
  }
  std::cout << "\n";
  return passed;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 3 || count > 4) {
    std::cerr << "usage: check_support MODEL.pt INPUTS.pt [LIBRARY]\n";
    return 2;
  }
  if (count == 4) {
    load_library(arguments[3]);
  }
  return check(arguments[1], arguments[2]) ? 0 : 1;
} catch (const std::exception& error) {
  std::cout << " FAILED: " << root_cause(error.what()) << "\n";
  return 1;
}
