#include <fmt/ranges.h>
#include <torch/csrc/jit/runtime/operator.h>

#include <algorithm>
#include <set>

#include "frontend/config.h"
#include "graph/operator_support.h"
#include "ir/program.h"
#include "ir/values.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

void check_op_names(const TaskGraph& graph, const std::vector<std::string>& patterns, const std::string& key) {
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(graph.tasks,
                            [&](const Task& task) { return op_matches(pattern, task.op, task.overload); })) {
      continue;
    }
    std::set<std::string> names;
    bool known = false;
    for (const std::shared_ptr<jit::Operator>& op : jit::getAllOperators()) {
      const c10::FunctionSchema& schema = op->schema();
      const std::string overload = schema.overload_name().empty() ? "default" : schema.overload_name();
      known = known || op_matches(pattern, schema.name(), overload);
      names.insert(pattern.find('.') == std::string::npos ? schema.name() : schema.name() + "." + overload);
    }
    if (!known) {
      fail("{} has '{}', which is no operator\n  the nearest are: {}", key, pattern,
           fmt::join(nearest(pattern.find("::") == std::string::npos ? "aten::" + pattern : pattern,
                             {names.begin(), names.end()}),
                     ", "));
    }
  }
}

void check_dtypes(const Device& device) {
  std::vector<std::string> names;
  names.reserve(kDtypes.size());
  for (const at::ScalarType type : kDtypes) {
    names.emplace_back(c10::getDtypeNames(type).first);
  }
  for (const std::string& dtype : device.dtypes.value_or(std::vector<std::string>())) {
    if (std::ranges::count(names, dtype) == 0) {
      fail("the dtypes of {} have '{}', which is no dtype\n  the nearest are: {}", device.name, dtype,
           fmt::join(nearest(dtype, names), ", "));
    }
  }
}

}  // namespace

void check_names(const TaskGraph& graph, const PlanOptions& config) {
  const Devices devices(config.devices, "cpu");
  for (const DeviceId id : devices.offered()) {
    const Device& device = devices[id];
    check_op_names(graph, device.supported_ops.value_or(std::vector<std::string>()), "supported_ops of " + device.name);
    check_op_names(graph, device.unsupported_ops, "unsupported_ops of " + device.name);
    check_dtypes(device);
  }
  check_op_names(graph, config.non_compute_ops, "non_compute_ops");
  check_op_names(graph, config.allowed_single_node_partition_ops, "allowed_single_node_partition_ops");
}

}  // namespace cleave
