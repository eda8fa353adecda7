#include "helpers/modules.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/randn.h>
#include <c10/util/ScopeExit.h>
#include <cleave/sim.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>
#include <random>

#include "api/planning.h"
#include "cli/compare.h"
#include "frontend/binding.h"
#include "frontend/machine.h"
#include "graph/constraints.h"
#include "graph/placement.h"
#include "plan/build.h"
#include "shard/planned.h"
#include "support/text.h"
#include "transform/fuse/planned.h"

namespace cleave::test {
namespace {

/// A random order of the top-level tasks in which each comes after its dependencies.
std::vector<TaskId> shuffled_order(const TaskGraph& graph, std::mt19937& random) {
  std::vector<TaskId> order;
  std::vector<TaskId> left = graph.top_level;
  while (!left.empty()) {
    std::vector<TaskId> ready = left;
    std::erase_if(ready, [&](TaskId task) {
      return std::ranges::any_of(graph.tasks[task].after,
                                 [&](TaskId each) { return std::ranges::count(left, each) > 0; });
    });
    std::erase(left, order.emplace_back(ready[random() % ready.size()]));
  }
  return order;
}

/// A call's result, or its error, and its arguments afterwards.
c10::IValue outcome(const Module& module, const std::string& method, const Inputs& call, int seed) {
  const at::NoGradGuard no_grad;
  const c10::IValue arguments = deep_copy(c10::ivalue::Tuple::create(call));
  at::manual_seed(seed);
  c10::IValue result;
  try {
    result = module.get_method(method)(arguments.toTupleRef().elements().vec());
  } catch (const std::exception& error) {
    result = root_cause(error.what());
  }
  return c10::ivalue::Tuple::create(result, arguments);
}

}  // namespace

at::Tensor normal(c10::IntArrayRef sizes, int seed) {
  return at::randn(sizes, at::detail::createCPUGenerator(seed));
}

Module script(const std::string& source, const std::vector<std::pair<std::string, c10::IValue>>& attributes) {
  Module module("Model");
  module.register_attribute("training", c10::BoolType::get(), false);
  for (const auto& [name, value] : attributes) {
    const c10::TypePtr type =
        name.starts_with("maybe") ? c10::OptionalType::ofTensor() : c10::unshapedType(value.type());
    module.register_attribute(name, type, value, false, value.isTensor());
  }
  module.define(source + "\n");
  return module;
}

Config on_sims(int count, std::optional<std::int64_t> memory) {
  Config config;
  for (int i = 0; i < count; ++i) {
    config.devices.push_back({.device = "sim:" + std::to_string(i), .memory = memory});
  }
  return config;
}

Plan scattered_plan(const Module& module, const Inputs& example, int count, unsigned seed, bool fuse,
                    const Plan::Cuts& cuts) {
  std::mt19937 random(seed);
  Analysis analysis = analyze_methods(module, {"forward"});
  const Examples examples = bind_examples(module, {{"forward", example}});
  PlanRequest request{build_model(analysis, examples), {with_memory_reported(on_sims(count)).devices, "cpu"}, {}};
  if (!cuts.empty()) {
    shard::cut_as_planned(analysis, cuts, request.model.sizing.method == "example_run");
    request.model = shard::size_cut(analysis, cuts, request.model, examples);
  }
  if (fuse) {
    request = fuse_request(analysis, request, examples, {});
  }
  const TaskGraph& graph = request.model.graph;
  const Devices& devices = request.devices;

  Placement placement{Labels(graph.tasks.size()), shuffled_order(graph, random), {}};
  for (const TaskId id : graph.tasks.ids()) {
    placement.device[id] = graph.tasks[id].on_caller ? devices.caller() : static_cast<DeviceId>(random() % count);
  }
  const IdVector<TaskId, TaskId> leaders = together_leaders(graph);  // Groups may overlap.
  for (const TaskId id : graph.tasks.ids()) {
    if (graph.tasks[id].on_caller) {
      placement.device[leaders[id]] = devices.caller();
    }
  }
  for (const TaskId id : graph.tasks.ids()) {
    placement.device[id] = placement.device[leaders[id]];
  }
  placement.home = homes_with_first_users(graph, placement.device);
  for (const TaskId id : graph.top_level) {
    if (devices.is_like_cuda(DeviceId{}) && graph.tasks[id].kind == TaskKind::kCompute) {
      placement.early.emplace(id, static_cast<DeviceId>(random() % count));
    }
  }
  const std::vector<Stage> stages = cut_into_stages(graph, placement);
  const ExactMemory used = exact_memory(graph, devices, placement);
  verify(graph, devices, placement, stages, used.memory);
  return build_plan(request.model, devices, {}, {}, {placement, stages}, used);
}

Module reloaded(const Module& module, std::optional<c10::Device> map_location) {
  std::stringstream file;
  module.save(file);
  return torch::jit::load(file, map_location);
}

c10::IValue deep_copy(const c10::IValue& value) {
  StorageMover copy([](const at::Tensor& bytes) { return bytes.clone(); });
  return DeepCopy([&](const at::Tensor& tensor) { return copy(tensor); })(value);
}

testing::AssertionResult same(const c10::IValue& expected, const c10::IValue& actual) {
  try {
    cli::compare(expected, actual, {1e-5, 1e-5}, "value");
  } catch (const Error& error) {
    return testing::AssertionFailure() << error.what();
  }
  return testing::AssertionSuccess();
}

namespace {

/// Whether the tensors that share a storage in one outcome also do in the other. The original's state is left out: in a
/// split, it may be on another device than the caller. So is what was stored in an argument's list, which got a copy.
testing::AssertionResult shares_alike(const Module& original, const c10::IValue& expected, const c10::IValue& actual) {
  const auto tensors_of = [](const c10::IValue& value) {
    std::vector<at::Tensor> tensors;
    for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
    return tensors;
  };
  const auto result_and_tensor_arguments = [&](const c10::IValue& outcome) {
    std::vector<at::Tensor> tensors = tensors_of(outcome.toTupleRef().elements()[0]);
    for (const c10::IValue& argument : outcome.toTupleRef().elements()[1].toTupleRef().elements()) {
      if (argument.isTensor()) {
        tensors.push_back(argument.toTensor());
      }
    }
    return tensors;
  };
  const std::vector<at::Tensor> wanted = result_and_tensor_arguments(expected);
  const std::vector<at::Tensor> found = result_and_tensor_arguments(actual);
  std::vector<at::Tensor> left_out = tensors_of(original._ivalue());
  for (const c10::IValue& argument : expected.toTupleRef().elements()[1].toTupleRef().elements()) {
    if (argument.isList()) {
      std::ranges::copy(tensors_of(argument), std::back_inserter(left_out));
    }
  }
  const std::size_t results = tensors_of(expected.toTupleRef().elements()[0]).size();
  for (std::size_t first = 0; first < results; ++first) {
    const bool is_left_out =
        std::ranges::any_of(left_out, [&](const at::Tensor& own) { return own.is_alias_of(wanted[first]); });
    for (std::size_t second = first + 1; !is_left_out && second < wanted.size(); ++second) {
      if (wanted[first].is_alias_of(wanted[second]) && !found[first].is_alias_of(found[second])) {
        return testing::AssertionFailure() << "tensors " << first << " and " << second << " no longer share a storage";
      }
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult compare_calls(const Module& original, const Module& split, const std::vector<Inputs>& calls,
                                       const std::string& method, bool optimise_original) {
  int seed = 0;
  for (int round = 0; round < 3; ++round) {  // The executor changes its code on the second and third call.
    for (const Inputs& call : calls) {
      const c10::IValue expected = [&] {
        const torch::jit::GraphOptimizerEnabledGuard guard(optimise_original);
        return outcome(original, method, call, ++seed);
      }();
      const c10::IValue actual = outcome(split, method, call, seed);
      testing::AssertionResult result = same(expected, actual);
      if (result) {
        result = same(original._ivalue(), split._ivalue());
      }
      if (result) {
        result = shares_alike(original, expected, actual);
      }
      for_each_tensor(actual.toTupleRef().elements()[0], [&](const at::Tensor& tensor) {
        if (tensor.device() != caller_device({call})) {
          result = testing::AssertionFailure() << "a result is on " << tensor.device();
        }
      });
      if (!result) {
        const c10::IValue& error = actual.toTupleRef().elements()[0];
        return result << "\nin call " << seed << " " << (error.isString() ? error.toStringRef() : "");
      }
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace

testing::AssertionResult behaves_alike(const Module& original, const Module& split, const std::vector<Inputs>& calls,
                                       const std::string& method) {
  return compare_calls(original, split, calls, method, /*optimise_original=*/true);
}

testing::AssertionResult behaves_alike(const std::function<Module()>& make_original,
                                       const std::function<Module()>& make_split, const std::vector<Inputs>& calls) {
  const testing::AssertionResult result = behaves_alike(make_original(), make_split(), calls);
  if (result || !compare_calls(make_original(), make_split(), calls, "forward", /*optimise_original=*/false)) {
    return result;
  }
  std::cout << "the split equals the original only as it runs unoptimised\n";
  return testing::AssertionSuccess();
}

testing::AssertionResult stays_within(const Module& original, const Plan& plan, const Inputs& example) {
  const auto index_of = [](const Plan::Device& device) { return c10::Device(device.device).index(); };
  std::vector<std::pair<Plan::Device, std::int64_t>> sims;
  for (const Plan::Device& device : plan.devices) {
    if (device.device.starts_with("sim")) {
      sims.emplace_back(device, sim::allocated_bytes(index_of(device)));
    }
    if (device.segment_bytes > 0) {
      sim::set_memory(index_of(device), device.peak_bytes);
    }
  }
  const auto lift_caps = c10::make_scope_exit([&] {
    for (const auto& [device, before] : sims) {
      sim::set_memory(index_of(device), std::nullopt);
    }
  });
  const Module split = cleave::apply(original, plan);
  sim::reset_peaks();
  for (int call = 0; call < 3; ++call) {
    const c10::IValue result = outcome(split, plan.methods.front(), example, call).toTupleRef().elements()[0];
    if (result.isString() && result.toStringRef().find("out of memory") != std::string::npos) {
      return testing::AssertionFailure() << result.toStringRef();
    }
  }
  for (const auto& [device, before] : sims) {
    if (const std::int64_t peak = sim::peak_bytes(index_of(device)) - before; peak > device.peak_bytes) {
      return testing::AssertionFailure() << device.name << " held " << peak << " for a planned " << device.peak_bytes;
    }
  }
  return testing::AssertionSuccess();
}

Scratch::Scratch()
    : path_(std::filesystem::temp_directory_path() / ("cleave-test-" + std::to_string(std::random_device()()))) {
  std::filesystem::create_directory(path_);
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace cleave::test
