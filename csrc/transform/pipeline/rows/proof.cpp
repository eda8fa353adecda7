#include "transform/pipeline/rows/proof.h"

#include <ATen/core/grad_mode.h>
#include <fmt/format.h>
#include <torch/csrc/jit/api/function_impl.h>

#include <algorithm>
#include <set>

#include "frontend/sizing/node_runner.h"
#include "frontend/sizing/probe.h"
#include "ir/inline_calls.h"
#include "ir/node_kinds.h"
#include "ir/values.h"
#include "kernels/group.h"
#include "support/text.h"
#include "transform/pipeline/rows/trial.h"

namespace cleave::rows {
namespace {

struct Objection : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::string name_in_message(const jit::Node* node) {
  const std::string path = module_path(node);
  return fmt::format("{}{}", node->kind().toQualString(), path.empty() ? "" : " in " + path);
}

bool raises(const jit::Block* block) {
  return std::ranges::any_of(block->nodes(),
                             [](const jit::Node* node) { return node->kind() == prim::RaiseException; });
}

c10::IValue on_meta(const c10::IValue& value) {
  return DeepCopy([](const at::Tensor& tensor) { return is_plain(tensor) ? to_meta(tensor) : tensor; })(value);
}

/// Whether an operator gives new tensors, or views, as opposed to numbers or the contents of a container.
bool makes_tensors(const jit::Node* node) {
  constexpr std::array<std::string_view, 9> kOnContainers{"__getitem__", "append",    "extend", "insert", "pop",
                                                          "list",        "_set_item", "values", "items"};
  const auto has_tensors = [](const jit::Value* value) { return holds_tensors(value->type()); };
  const std::string_view name = node->kind().toUnqualString();
  const bool is_on_a_list = !node->inputs().empty() && node->input(0)->type()->kind() == c10::TypeKind::ListType &&
                            (name == "add" || name == "slice");
  return node->kind() == aten::set_data || (node->kind() == prim::abs && is_tensor(node->output()->type())) ||
         node->kind() == c10::Symbol::prim("data") ||
         (!node->kind().is_prim() && std::ranges::any_of(node->outputs(), has_tensors) && !is_on_a_list &&
          std::ranges::count(kOnContainers, name) == 0);
}

/// Whether a node that makes no tensors gives on meta tensors what it would on real ones, of any number of rows. One
/// that asks for a device's type, for strides or for a mode does not.
bool answers_truly(const Call& call) {
  static const std::set<std::string_view> kTrue{"size",
                                                "sym_size",
                                                "shape",
                                                "dim",
                                                "ndim",
                                                "numel",
                                                "sym_numel",
                                                "len",
                                                "dtype",
                                                "device",
                                                "layout",
                                                "is_floating_point",
                                                "is_complex",
                                                "is_nested",
                                                "is_sparse",
                                                "is_quantized",
                                                "is_mkldnn",
                                                "is_scripting",
                                                "__is__",
                                                "__isnot__",
                                                "unchecked_cast",
                                                "unchecked_unwrap_optional",
                                                "isinstance",
                                                "SetAttr",
                                                "ListConstruct",
                                                "TupleConstruct",
                                                "DictConstruct",
                                                "append",
                                                "insert",
                                                "_set_item",
                                                "warn"};
  const std::string_view name = call.node->kind().toUnqualString();
  const auto is_a_stand_in = [](const Twin& each) {
    return each[0].isDevice() || (each[0].isTensor() && each[0].toTensor().defined() && each[0].toTensor().is_meta());
  };
  return kTrue.contains(name) ||
         !(name.starts_with("is_") || name.starts_with("get_") || std::ranges::any_of(call.inputs, is_a_stand_in));
}

/// Runs a graph for both trials at once.
class Walk {
 public:
  /// A value that is not known, and the node that made it so. That is harmless if nothing needs it.
  struct Entry {
    Twin twin{};
    const jit::Node* unknown_since = nullptr;
    RowTest by_rows{};  ///< For an unknown bool, if the number of rows decides it.
  };
  using Entries = std::vector<Entry>;

  BatchDims dims;
  std::vector<RowTest> checks;

  Entries run(jit::Block* block, const Entries& inputs) {
    for (std::size_t at = 0; at < inputs.size(); ++at) {
      entries_[block->inputs()[at]] = inputs[at];
    }
    for (jit::Node* node : block->nodes()) {
      const Entries outputs = run(node, entries_of(node->inputs()));
      for (std::size_t at = 0; at < outputs.size(); ++at) {
        entries_[node->output(at)] = outputs[at];
      }
    }
    return entries_of(block->outputs());
  }

  static const c10::IValue& fixed(const Entry& entry, std::string_view use) {
    if (entry.unknown_since != nullptr) {
      throw Objection(fmt::format("{} may depend on the size of the batch or on the device, and is needed {}",
                                  name_in_message(entry.unknown_since), use));
    }
    if (counts_rows(entry.twin)) {
      throw Objection(fmt::format("the size of the batch is used, {}", use));
    }
    return entry.twin[0];
  }

 private:
  Entries entries_of(c10::ArrayRef<jit::Value*> values) const {
    return c10::fmap(values, [&](const jit::Value* value) { return entries_.at(value); });
  }

  Entries run(jit::Node* node, const Entries& inputs) {
    if (node->kind() == prim::If) {
      return run(node->blocks()[takes_first_branch(node, inputs[0]) ? 0 : 1], {});
    }
    if (node->kind() == prim::Loop) {
      return run_loop(node, inputs);
    }
    if (node->kind() == prim::Constant) {
      const auto constant = [&] {
        const c10::IValue value = jit::toIValue(node->output()).value_or(c10::IValue());
        return value.isTensor() && value.toTensor().dim() == 0 && value.toTensor().is_cpu() ? value : on_meta(value);
      };
      return {{{constant(), constant()}}};
    }
    if (node->kind() == prim::GetAttr && inputs[0].twin[0].isModule()) {
      const c10::IValue value = inputs[0].twin[0].toObjectRef().getAttr(node->s(c10::attr::name));
      return {{value.isModule() ? Twin{value, value} : Twin{on_meta(value), on_meta(value)}}};
    }
    if (const auto unknown = std::ranges::find_if(inputs, &Entry::unknown_since); unknown != inputs.end()) {
      if (makes_tensors(node) || is_mutable(node)) {
        fixed(*unknown, "for " + name_in_message(node));
      }
      RowTest by_rows = node->kind() == aten::Bool ? unknown->by_rows : nullptr;
      if (node->kind() == aten::__not__ && unknown->by_rows) {
        by_rows = std::not_fn(unknown->by_rows);
      }
      return Entries(node->outputs().size(), {{}, unknown->unknown_since, by_rows});
    }
    return is_fused(node->kind().toQualString()) ? run_fused(node, inputs) : run_operator(node, inputs);
  }

  /// A branch that raises is never followed. If every request of this form takes it, so does their batch.
  bool takes_first_branch(const jit::Node* node, const Entry& condition) {
    const bool is_check = raises(node->blocks()[0]) || raises(node->blocks()[1]);
    const bool passes_if = raises(node->blocks()[1]);
    if (is_check && condition.by_rows) {
      checks.emplace_back([test = condition.by_rows, passes_if](std::int64_t rows) { return test(rows) == passes_if; });
      return passes_if;
    }
    const bool value = fixed(condition, "for a branch").toBool();
    return is_check ? passes_if : value;
  }

  static bool is_mutable(const jit::Node* node) {
    return node->kind() == prim::SetAttr || (node->maybeSchema() != nullptr && node->schema().is_mutable());
  }

  Entries run_loop(jit::Node* node, Entries carried) {
    constexpr std::int64_t kMostTrips = 100'000;
    const std::int64_t trips = fixed(carried.front(), "for a loop").toInt();
    carried.erase(carried.begin());
    for (std::int64_t trip = 0; trip < trips && fixed(carried.front(), "for a loop").toBool(); ++trip) {
      if (++trips_ > kMostTrips) {
        throw Objection(fmt::format("its loops make more than {} trips", kMostTrips));
      }
      carried.front() = {{trip, trip}};
      carried = run(node->blocks()[0], carried);
    }
    carried.erase(carried.begin());
    return carried;
  }

  Entries run_fused(const jit::Node* node, const Entries& inputs) {
    Entries flat;
    for (const Entry& list : std::span(inputs).subspan(1)) {
      for (std::size_t at = 0; at < list.twin[0].toListRef().size(); ++at) {
        flat.push_back({{list.twin[0].toListRef()[at], list.twin[1].toListRef()[at]}});
      }
    }
    Entries results =
        run(groups_.emplace_back(FusedKernel::of(inputs[0].twin[0].toStringRef()).graph())->block(), flat);
    if (is_tensor(node->output()->type())) {
      return results;
    }
    const auto list_of = [&](std::size_t trial) {
      return c10::fmap(results, [&](const Entry& each) { return each.twin.at(trial).toTensor(); });
    };
    return {{{list_of(0), list_of(1)}}};
  }

  jit::Stack run_trial(jit::Node* node, jit::Stack stack) {
    if (const c10::FunctionSchema* schema = makes_tensors(node) ? node->maybeSchema() : nullptr) {
      const std::optional<int> device = schema->argumentIndexWithName("device");
      const bool is_factory = std::ranges::none_of(stack, &c10::IValue::isTensor);
      if (device && (is_factory || (!stack[*device].isNone() && !stack[0].toTensor().is_cpu()))) {
        stack[*device] = c10::Device(c10::kMeta);
      } else if (device && !stack[*device].isNone()) {  // A traced model's number stays one.
        stack[*device] = c10::Device(c10::kCPU);
      }
    }
    try {
      const Observation seen = observe([&] { runner_.run(node, stack); }, {.with_trials = false});
      if (seen.count) {
        throw Objection(name_in_message(node) + " gives a size or a number that depends on the data");
      }
    } catch (const Objection&) {
      throw;
    } catch (const std::exception& error) {
      const std::string cause = root_cause(error.what());
      throw Objection(fmt::format("{} cannot be followed on shapes for other sizes of the batch: {}",
                                  name_in_message(node), cause.substr(0, cause.find('\n'))));
    }
    return stack;
  }

  Entries run_operator(jit::Node* node, const Entries& entries) {
    const std::vector<Twin> inputs = c10::fmap(entries, [](const Entry& each) { return each.twin; });
    std::vector<Twin> outputs(node->outputs().size());
    for (std::size_t trial = 0; trial < 2; ++trial) {
      const jit::Stack results = run_trial(node, c10::fmap(inputs, [&](const Twin& each) { return each.at(trial); }));
      for (std::size_t at = 0; at < outputs.size(); ++at) {
        outputs[at].at(trial) = results.at(at);
      }
    }
    const Call call{node, inputs, outputs};
    const auto is_on_meta = [](const Twin& each) {
      return !each[0].isTensor() || !each[0].toTensor().defined() || each[0].toTensor().is_meta();
    };
    if (makes_tensors(node) && std::ranges::all_of(outputs, is_on_meta)) {
      if (!carry_rows(call, dims)) {
        throw Objection(name_in_message(node) + " may mix the rows, or has no rule that says otherwise");
      }
    } else if (!answers_truly(call) || (std::ranges::any_of(inputs, counts_rows) && !is_linear_in_rows(call))) {
      if (is_mutable(node)) {
        throw Objection(name_in_message(node) + " computes with the size of the batch");
      }
      return Entries(outputs.size(), {{}, node, as_comparison(call)});
    }
    return c10::fmap(outputs, [](const Twin& each) { return Entry{each}; });
  }

  std::unordered_map<const jit::Value*, Entry> entries_;
  NodeRunner runner_;
  std::vector<std::shared_ptr<jit::Graph>> groups_;
  std::int64_t trips_ = 0;
};

}  // namespace

Prover::Prover(const jit::Module& module, const std::string& method)
    : module_(module),
      graph_(
          inline_calls(*jit::toGraphFunction(find_method(module, method).function()).graph(), module._ivalue()).graph) {
}

Verdict Prover::prove(const std::array<Inputs, 2>& trials) const {
  const at::NoGradGuard no_gradients;
  Walk walk;
  Walk::Entries arguments{{{module_._ivalue(), module_._ivalue()}}};
  for (std::size_t at = 0; at < trials[0].size(); ++at) {
    arguments.push_back({{trials[0][at], trials[1][at]}});
    std::vector<at::Tensor> others;
    for_each_tensor(trials[1][at], [&](const at::Tensor& tensor) { others.push_back(tensor); });
    std::size_t next = 0;
    for_each_tensor(trials[0][at], [&](const at::Tensor& tensor) {
      if (tensor.sizes() != others.at(next++).sizes()) {
        walk.dims.set(tensor, {});
      }
    });
  }
  try {
    const Walk::Entry result = walk.run(graph_->block(), arguments).at(0);
    for_each_tensor(Walk::fixed(result, "for a result"), [&](const at::Tensor& tensor) {
      const BatchDim* place = walk.dims.find(tensor);
      if (place == nullptr || place->dim != 0 || place->is_row_number || tensor.size(0) != kTrialRows[0]) {
        throw Objection("a result's first dimension is not the batch");
      }
    });
  } catch (const Objection& objection) {
    return {objection.what()};
  } catch (const std::exception& error) {
    return {"it cannot be followed on shapes: " + root_cause(error.what())};
  }
  return {"", std::move(walk.checks)};
}

}  // namespace cleave::rows
