// The operators and classes behind torch_cleave.dispatch.

#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/jit_exception.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "api/bindings/arguments.h"
#include "api/in_place.h"
#include "api/planning.h"
#include "support/fail.h"
#include "support/progress.h"

namespace cleave {
namespace {

using c10::IValue;

/// The arguments of one call of a captured graph. Python lets go of the cache once it is in here, so that each of its
/// tensors is freed as soon as the graph has replaced it.
class GraphCall : public torch::CustomClassHolder {
 public:
  GraphCall(const std::vector<at::Tensor>& tensors, const std::vector<std::int64_t>& numbers,
            const c10::Dict<std::string, at::Tensor>& cache)
      : arguments_{c10::ivalue::Tuple::create(c10::fmap<IValue>(tensors)),
                   c10::ivalue::Tuple::create(c10::fmap<IValue>(numbers)), cache} {}

  /// `conditions` is a module that was imported with nothing but its conditions.
  bool satisfies(const IValue& conditions) const {
    try {
      call(conditions, "forward", arguments_);
      return true;
    } catch (const jit::JITException&) {
      return false;
    }
  }

  IValue run(const IValue& split, const std::string& method) { return call(split, method, std::move(arguments_)); }

 private:
  /// The executor's profiling and fusing would take seconds for each graph, and change its memory.
  static IValue call(const IValue& module, const std::string& method, Inputs arguments) {
    const jit::GraphOptimizerEnabledGuard plain(false);
    return module.toModule().get_method(method)(std::move(arguments));
  }

  Inputs arguments_;
};

/// A progress bar for a step that runs in Python.
class ProgressBar : public torch::CustomClassHolder {
 public:
  explicit ProgressBar(const std::string& label) { progress_.emplace(label); }

  void close() { progress_.reset(); }

 private:
  std::optional<Progress> progress_;
};

/// The plan as JSON, or else why nothing fits.
std::tuple<std::optional<std::string>, std::string> try_plan(const IValue& module, const IValue& methods,
                                                             const std::string& config, const IValue& masks) {
  try {
    return {plan(to_module(module), {}, python_config(methods, config, masks)).to_json(), ""};
  } catch (const NoPlacement& error) {
    return {std::nullopt, error.what()};
  }
}

IValue apply_sharing(const IValue& module, const std::string& text) {
  Planned planned = adopt_plan(to_module(module), Plan::from_json(text));
  return apply_plan(to_module(module), planned.plan, std::move(planned.analysis), Relocation::kShare)._ivalue();
}

/// The split, or else None and why nothing fits.
std::tuple<IValue, std::string> try_split_in_place(const IValue& module, const IValue& methods,
                                                   const std::string& config, const IValue& masks,
                                                   const std::string& first, const IValue& shards) {
  const auto placed = c10::fmap(to_inputs(shards), [](const IValue& each) {
    const Inputs fields = to_inputs(each);
    return shard::PlacedShards{fields.at(0).toTensor(), fields.at(1).toInt(), fields.at(2).toTensorVector()};
  });
  try {
    return {split_in_place(to_module(module), python_config(methods, config, masks), Plan::from_json(first), placed)
                ._ivalue(),
            ""};
  } catch (const NoPlacement& error) {
    return {IValue(), error.what()};
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cleave, library) {
  library.class_<GraphCall>("_GraphCall")
      .def(torch::init<std::vector<at::Tensor>, std::vector<std::int64_t>, c10::Dict<std::string, at::Tensor>>())
      .def("satisfies", &GraphCall::satisfies)
      .def("run", &GraphCall::run);
  library.class_<ProgressBar>("_ProgressBar").def(torch::init<std::string>()).def("close", &ProgressBar::close);
  library.def("_try_plan(Any module, Any methods, str config, Any masks) -> (str?, str)", try_plan);
  library.def("_apply_sharing(Any module, str plan) -> Any", apply_sharing);
  library.def(
      "_try_split_in_place(Any module, Any methods, str config, Any masks, str first, Any shards) -> (Any, str)",
      try_split_in_place);
}

}  // namespace cleave
