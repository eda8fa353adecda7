// The executor gives a pass a graph, but neither the module nor the arguments, and a plan needs both. So the pass only
// wraps the graph in one node. That node plans on its first run, and runs the graph unsplit once no PassGuard is alive.

#include <c10/util/ScopeExit.h>
#include <cleave/pass.h>
#include <torch/csrc/jit/passes/pass_manager.h>
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <iostream>
#include <map>
#include <mutex>
#include <ranges>

#include "api/planning.h"
#include "ir/inline_calls.h"
#include "ir/node_state.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

/// Set while a wrapped graph runs whole, so that its own executor's passes do not wrap it again.
thread_local bool running_whole = false;

/// The split of one graph, for one module under one PassGuard. If splitting failed, `code` is empty.
struct Split {
  c10::weak_intrusive_ptr<c10::ivalue::Object> module;
  std::once_flag planned{};
  jit::CompilationUnit unit{};
  std::optional<jit::Code> code{};
  std::string failure{};
};

/// The guards that are alive, and the splits made under each.
class GuardRegistry {
 public:
  static GuardRegistry& instance() {
    static auto* const registry = new GuardRegistry();  // Never destroyed: devices may be gone by the time of exit.
    return *registry;
  }

  void add(std::shared_ptr<const Config> config) {
    const std::scoped_lock lock(mutex_);
    entries_.push_back({std::move(config), {}});
  }

  void remove(const std::shared_ptr<const Config>& config) {
    Splits freed;  // Destroyed after the lock is released, as freeing a tensor may take the GIL.
    const std::scoped_lock lock(mutex_);
    const auto entry = std::ranges::find(entries_, config, &Entry::config);
    freed.swap(entry->splits);
    entries_.erase(entry);
  }

  bool active() {
    const std::scoped_lock lock(mutex_);
    return !entries_.empty();
  }

  /// The newest guard's config and its split for this module (instances share a graph). Nulls if no guard is alive.
  std::pair<std::shared_ptr<const Config>, std::shared_ptr<Split>> find(std::uint64_t graph,
                                                                        const c10::IValue& module) {
    Splits freed;
    const std::scoped_lock lock(mutex_);
    if (entries_.empty()) {
      return {};
    }
    auto& [config, splits] = entries_.back();
    const Splits::key_type key{graph, module.internalToPointer()};
    if (!splits.contains(key)) {
      for (auto each = splits.begin(); each != splits.end();) {
        const auto current = each++;
        if (current->second->module.expired()) {
          freed.insert(splits.extract(current));
        }
      }
      splits[key] = std::make_shared<Split>(decltype(Split::module)(module.toObject()));
    }
    return {config, splits[key]};
  }

 private:
  using Splits = std::map<std::pair<std::uint64_t, const void*>, std::shared_ptr<Split>>;

  struct Entry {
    std::shared_ptr<const Config> config;
    Splits splits;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

class WrappedGraph final : public torch::CustomClassHolder {
 public:
  explicit WrappedGraph(jit::Graph& graph) : graph_(inline_calls(graph, {}).graph), whole_(graph_, "whole") {}

  void run(jit::Stack& stack) {
    const auto [config, split] = GuardRegistry::instance().find(id_, stack.front());
    if (split) {
      std::call_once(split->planned, [&] { plan(*config, stack, *split); });
      if (split->code) {
        jit::InterpreterState(*split->code).run(stack);
        return;
      }
      if (config->strict) {
        throw Error(split->failure);
      }
    }
    const bool was_whole = std::exchange(running_whole, true);
    const auto restore = c10::make_scope_exit([&] { running_whole = was_whole; });
    whole_.run(stack);
  }

 private:
  void plan(const Config& config, const jit::Stack& arguments, Split& split) const {
    const std::string name = arguments.front().toObjectRef().name();
    try {
      std::shared_ptr<jit::Graph> graph = graph_;
      const Plan made = split_graph(graph, arguments, config, split.unit);
      split.code.emplace(graph, "split");
      if (config.verbose) {
        std::cerr << "cleave: the plan for " << printable(name) << "\n" << made;
      }
    } catch (const std::exception& error) {
      split.failure = printable(fmt::format("Cleave cannot split {}: {}", name, error.what()));
      if (!config.strict) {
        TORCH_WARN(split.failure, "\n  it runs whole instead");
      }
    }
  }

  static inline std::atomic<std::uint64_t> count_ = 0;
  std::uint64_t id_ = ++count_;
  std::shared_ptr<jit::Graph> graph_;
  jit::GraphExecutor whole_;
};

void run_wrapped(jit::Stack& stack) {
  const c10::IValue wrapped = jit::pop(stack);
  jit::Stack own = jit::pop(stack).toTupleRef().elements().vec();
  state_in<WrappedGraph>(wrapped)->run(own);
  stack.push_back(std::move(own.back()));
}

void wrap(std::shared_ptr<jit::Graph>& graph) {
  // Graphs without a module are stages, fallbacks and autograd's pieces, or functions that have no weights to place.
  if (running_whole || graph->inputs().empty() || !is_module(graph->inputs()[0]->type()) ||
      graph->outputs().size() != 1 || !GuardRegistry::instance().active() || is_split(*graph)) {
    return;
  }
  const auto wrapped = c10::make_intrusive<WrappedGraph>(*graph);
  const std::vector<jit::Node*> old(graph->nodes().begin(), graph->nodes().end());
  const jit::WithInsertPoint guard(graph->return_node());
  jit::Value* arguments = graph->insertNode(graph->createTuple(graph->inputs()))->output();
  jit::Node* call = graph->insertNode(
      graph->create(c10::Symbol::fromQualString("cleave::_run"), {arguments, emit_state(*graph, wrapped)}));
  graph->return_node()->replaceInput(0, call->output()->setType(c10::unshapedType(graph->outputs()[0]->type())));
  for (jit::Node* node : std::views::reverse(old)) {
    node->destroy();
  }
}

/// The executor's list of passes is not safe to change while it runs, so the pass enters it once and for good.
void install_pass() {
  static const jit::RegisterOperators registered({jit::Operator("cleave::_run(Any arguments, Any graph) -> Any",
                                                                run_wrapped, c10::AliasAnalysisKind::CONSERVATIVE)});
  [[maybe_unused]] static const auto installed = jit::registerPrePass(wrap);
}

}  // namespace

PassGuard register_pass(const Config& config) {
  check_config(config);
  if (!config.methods.empty()) {
    fail("the pass takes no methods: it splits each method that is called\n  remove them from the config");
  }
  install_pass();
  const auto shared = std::make_shared<const Config>(config);
  GuardRegistry::instance().add(shared);
  return PassGuard(shared);
}

PassGuard::~PassGuard() {
  if (config_) {
    GuardRegistry::instance().remove(config_);
  }
}

}  // namespace cleave
