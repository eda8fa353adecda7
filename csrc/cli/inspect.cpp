#include <fmt/ranges.h>
#include <torch/csrc/jit/api/function_impl.h>

#include <algorithm>
#include <map>

#include "api/planning.h"
#include "api/storage.h"
#include "cli/request.h"
#include "cost/memory.h"
#include "export/importer.h"
#include "frontend/binding.h"
#include "partition/strategy.h"
#include "support/guard.h"
#include "support/json.h"
#include "transform/prune/places.h"
#include "views/table.h"
#include "views/views.h"

namespace cleave::cli {
namespace {

constexpr std::size_t kRowsShown = 8;
constexpr std::ptrdiff_t kFewestModules = 4;
constexpr std::size_t kMostModules = 24;

void add_module(const jit::Module& module, Report& report) {
  for (const jit::Method& method : module.get_methods()) {
    const std::string signature = signature_of(method);
    report.json["methods"].push_back(signature);
    report.text += signature + "\n";
  }
}

void add_names(const jit::Module& module, const std::string& method, Report& report) {
  jit::Function& function = find_method(module, method).function();
  const Inlined inlined = inline_calls(*jit::toGraphFunction(function).graph(), module._ivalue());
  const Places places(module, function, inlined);
  std::vector<std::string> modules = places.modules();
  report.json["arguments"] = places.arguments();
  report.json["modules"] = modules;
  report.json["results"] = places.results();

  // Lists only the outermost modules, going deeper until there are at least kFewestModules.
  const auto depth = [](const std::string& name) { return std::ranges::count(name, '.'); };
  std::ptrdiff_t deepest = 0;
  const auto count_to = [&](std::ptrdiff_t limit) {
    return std::ranges::count_if(modules, [&](const std::string& name) { return depth(name) <= limit; });
  };
  while (count_to(deepest) < std::min(kFewestModules, std::ssize(modules))) {
    ++deepest;
  }
  std::erase_if(modules, [&](const std::string& name) { return depth(name) > deepest; });
  if (modules.size() > kMostModules) {
    modules.resize(kMostModules);
    modules.emplace_back("...");
  }
  report.text += modules.empty() ? "" : "\n" + wrapped(fmt::format("modules: {}", fmt::join(modules, ", ")));
  report.text += "--names lists every module and node\n";
}

void add_nodes(const TaskGraph& graph, Report& report) {
  Bytes weights = 0;
  for (const Weight& weight : graph.weights) {
    weights += weight.first_user == kNone<TaskId> ? 0 : weight.bytes;
  }
  std::map<std::string, std::size_t> counts;
  report.json["nodes"] = Json::array();
  for (const Task& task : graph.tasks) {
    if (task.kind == TaskKind::kCompute) {
      ++counts[task.op];
      report.json["nodes"].push_back(task.name);
    }
  }
  report.json["weight_bytes"] = weights;
  report.json["operators"] = counts;

  std::vector<std::pair<std::string, std::size_t>> ranked(counts.begin(), counts.end());
  std::ranges::stable_sort(ranked, std::greater{}, [](const auto& entry) { return entry.second; });
  std::vector<std::vector<std::string>> rows{{"operator", "nodes"}};
  for (const auto& [op, count] : ranked) {
    rows.push_back({op, std::to_string(count)});
  }
  report.text += fmt::format("\n{}\nweights: {}\n", format_table("lr", rows), format_bytes(weights));
}

void add_memory(const Model& sized, Report& report) {
  const TaskGraph& graph = sized.graph;
  const Devices one({{.device = "accelerator"}}, "cpu");
  const MemoryUse use = exact_memory(graph, one, all_on(graph, one, DeviceId{})).memory[DeviceId{}];
  report.json["sizing"] = sized.sizing.method;
  report.json["workspace_bytes"] = use.workspace;
  report.json["branch_bytes"] = use.branches;
  report.json["peak_bytes"] = use.peak;

  const IdVector<TaskId, TaskMemory> needs = memory_alone(graph);
  std::vector<TaskId> ranked = graph.top_level;
  std::erase_if(ranked, [&](TaskId id) { return graph.tasks[id].kind == TaskKind::kGlue || needs[id].total() == 0; });
  std::ranges::stable_sort(ranked, std::greater{}, [&](TaskId id) { return needs[id].total(); });
  ranked.resize(std::min(ranked.size(), kRowsShown));
  std::vector<std::vector<std::string>> rows{{"largest nodes", "weights", "needs"}};
  report.json["largest_nodes"] = Json::array();
  for (const TaskId id : ranked) {
    rows.push_back({graph.tasks[id].name, format_bytes(needs[id].weights), format_bytes(needs[id].total())});
    report.json["largest_nodes"].push_back({{"node", graph.tasks[id].name}, {"bytes", needs[id].total()}});
  }
  report.text += fmt::format("peak on one device: {}\n\n{}", format_bytes(use.peak), format_table("lrr", rows));
}

}  // namespace

std::string inspect(const Options& options) {
  const jit::Module module = load_mapped(options.model);
  Report report;
  add_module(module, report);
  if (const std::optional<Plan> plan = plan_of(module)) {
    report.json["plan"] = parse_json(plan->to_json(), "plan");
    report.text += "\n" + format_plan(*plan, /*in_colour=*/false);
  } else if (has_example(options) || options.method != "forward" || module.find_method("forward")) {
    const Analysis analysis = analyze_methods(module, {options.method});
    add_names(module, options.method, report);
    add_nodes(analysis.graph, report);
    if (has_example(options) || exported::source_of(module) != nullptr) {
      add_memory(size_values(analysis, {bind_example(module, options.method, example_for(module, options))}), report);
    }
  }
  if (options.names) {
    report.text.clear();
    for (const char* key : {"arguments", "modules", "results", "nodes"}) {
      for (const Json& name : report.json.value(key, Json::array())) {
        report.text += one_line(name.get<std::string>()) + "\n";
      }
    }
  }
  return options.json ? format_json(report.json) : printable(report.text);
}

}  // namespace cleave::cli
