#include "export/importer.h"

#include <algorithm>

#include "export/conditions.h"
#include "export/module_tree.h"
#include "export/translator.h"
#include "ir/passes.h"
#include "support/fail.h"

namespace cleave::exported {
namespace {

using Reads = std::unordered_map<std::string, jit::Value*>;

/// The deleter of an imported module's compilation unit. It is the one place that lives as long as the module, and that
/// is neither saved nor copied to the modules that are made from it.
struct SourceHolder {
  Source source;
  const c10::ClassType* root = nullptr;

  void operator()(jit::CompilationUnit* unit) const { delete unit; }
};

std::unordered_set<std::string> module_paths_in(const JsonView& graph_module) {
  const auto paths =
      list_of([](const JsonView& call) { return call["fqn"].text(); })(graph_module["module_call_graph"]);
  return {paths.begin(), paths.end()};
}

/// The modes that show in the arguments of dropout, batch norm and recurrent layers.
Modes modes_in(const JsonView& graph_module) {
  const std::unordered_set<std::string> modules = module_paths_in(graph_module);
  Modes modes;
  visit_nodes(graph_module["graph"], [&](const JsonView& node) {
    std::optional<bool> training;
    bool matters = true;
    for (const JsonView& input : node["inputs"].items()) {
      const std::string name = input["name"].text();
      if (name == "train" || name == "training") {
        const std::optional<JsonView> flag = input["arg"].find("as_bool");
        training = flag && flag->flag();
      }
      matters = matters && !(name == "running_mean" && input["arg"].find("as_none"));  // It then always trains.
    }
    if (training && matters) {
      const std::vector<StackEntry> stack = module_stack(node, modules);
      modes.required[stack.empty() ? "" : stack.back().path] |= *training;
      modes.training = modes.training || *training;
    }
  });
  modes.required[""] = modes.training;  // The model's own code may have asked for the mode too.
  return modes;
}

void emit_mode_check(const Modes& modes, const ModuleTree& tree, Reads& reads) {
  if (modes.required.empty()) {
    return;
  }
  jit::Graph& graph = *reads.at("")->owningGraph();
  Values present;
  Values required;
  for (const auto& [path, training] : modes.required) {
    present.push_back(tree.emit_read(child_path(path, "training"), reads));
    required.push_back(graph.insertConstant(training));
  }
  const auto list = [&](const Values& flags) {
    return graph.insertNode(graph.createList(c10::BoolType::get(), flags))->output();
  };
  emit_require(
      graph.insert(aten::eq, {list(present), list(required)}),
      {std::string("the model is in another mode than its export fixed; leave the mode as it was, or call train() or "
                   "eval() before the export")});
}

/// Builds the graph of one method.
class MethodBuilder {
 public:
  MethodBuilder(const JsonView& program, ModuleTree& tree, const ImportOptions& options)
      : program_(program),
        graph_module_(program["graph_module"]),
        source_(graph_module_["graph"]),
        tree_(tree),
        root_(tree.module_at("")),
        options_(options),
        bindings_(*graph_, source_, options.location) {
    reads_[""] = graph_->addInput("self")->setType(root_.type());
  }

  /// Adds the method to the root module. Returns arguments of the export's sizes.
  std::vector<c10::IValue> build(const MethodToImport& method, const Modes& modes) {
    jit::CompilationUnit& unit = *root_._ivalue()->compilation_unit();
    const Arguments arguments = emit_arguments(*graph_, graph_module_, bind_weights(method), unit);
    for (const Leaf& leaf : arguments.leaves) {
      bindings_.bind(leaf.spec, leaf.value);
    }
    emit_mode_check(modes, tree_, reads_);
    emit_conditions(program_, arguments, bindings_);
    if (options_.only_conditions) {
      graph_->registerOutput(graph_->insertConstant(c10::IValue()));
    } else {
      emit_body(unit);
    }

    std::vector<c10::Argument> declared{c10::Argument("self", root_.type())};
    declared.insert(declared.end(), arguments.declared.begin(), arguments.declared.end());
    jit::Function* function =
        define_function(unit, c10::QualifiedName(root_.type()->annotation_str(), method.name), graph_);
    function->setSchema({method.name, "", declared, {c10::Argument("", graph_->outputs()[0]->type())}});
    root_.type()->addMethod(function);
    return hinted_arguments(arguments, source_, bindings_);
  }

 private:
  void emit_body(jit::CompilationUnit& unit) {
    ModuleCalls calls(*graph_, tree_.module_paths());
    const Values outputs = Translator(*graph_, source_, calls, options_.location).translate(source_, bindings_);
    calls.leave_all();
    const Values results = emit_mutations(outputs);
    const JsonView out_spec = graph_module_["module_call_graph"].items()[0]["signature"]["out_spec"];
    graph_->registerOutput(emit_tree(*graph_, read_pytree(out_spec, graph_module_, results.size()), results, unit));
    calls.mark_results();
  }

  /// Binds the graph's inputs that are weights, and returns the others.
  std::vector<JsonView> bind_weights(const MethodToImport& method) {
    const std::vector<JsonView> specs = graph_module_["signature"]["input_specs"].items();
    const std::vector<JsonView> inputs = source_["inputs"].items();
    if (specs.size() != inputs.size()) {
      fail("its signature has {} inputs, and its graph {}", specs.size(), inputs.size());
    }
    std::vector<JsonView> others;
    for (std::size_t i = 0; i < specs.size(); ++i) {
      const std::optional<WeightSpec> weight = read_weight_spec(specs[i]);
      if (!weight) {
        others.push_back(inputs[i]);
      }
      if (!weight || options_.only_conditions) {
        continue;
      }
      using Role = ModuleTree::Role;
      const Role buffer = weight->is_persistent ? Role::kBuffer : Role::kAttribute;
      const std::string path =
          tree_.add_weight(weight->path, method.weight(weight->path), weight->is_parameter ? Role::kParameter : buffer);
      weights_[weight->path] = tree_.emit_read(path, reads_);
      bindings_.bind(inputs[i], weights_[weight->path]);
    }
    return others;
  }

  /// A functional graph returns the new contents of what it changes. Writes those back, and returns the other outputs.
  Values emit_mutations(Values outputs) {
    const std::vector<JsonView> specs = graph_module_["signature"]["output_specs"].items();
    if (specs.size() != outputs.size()) {
      fail("its signature has {} outputs, and its graph {}", specs.size(), outputs.size());
    }
    std::unordered_map<jit::Value*, jit::Value*> written;
    Values results;
    for (std::size_t i = 0; i < specs.size(); ++i) {
      const Tagged spec = tagged(specs[i]);
      if (spec.tag == "user_output") {
        results.push_back(outputs[i]);
      } else {
        written[outputs[i]] = graph_->insert(aten::copy_, {target_of(spec), outputs[i]});
      }
    }
    return c10::fmap(results, [&](jit::Value* result) { return written.contains(result) ? written[result] : result; });
  }

  jit::Value* target_of(const Tagged& mutation) {
    if (mutation.tag == "user_input_mutation") {
      const Json input{{"as_tensor", {{"name", mutation.value["user_input_name"].text()}}}};
      return bindings_.read({input, mutation.value.place()});
    }
    if (mutation.tag != "buffer_mutation" && mutation.tag != "parameter_mutation") {
      refuse_tag(mutation);
    }
    const bool is_buffer = mutation.tag == "buffer_mutation";
    const std::string path = mutation.value[is_buffer ? "buffer_name" : "parameter_name"].text();
    if (!weights_.contains(path)) {
      fail("it writes to '{}', which is none of its weights", path);
    }
    return is_buffer ? weights_[path] : graph_->insert(aten::detach, {weights_[path]});
  }

  const JsonView& program_;
  JsonView graph_module_;
  JsonView source_;
  ModuleTree& tree_;
  jit::Module root_;
  const ImportOptions& options_;
  std::shared_ptr<jit::Graph> graph_ = std::make_shared<jit::Graph>();
  Bindings bindings_;
  Reads reads_;
  Reads weights_;  ///< By their paths in the program.
};

}  // namespace

std::optional<WeightSpec> read_weight_spec(const JsonView& spec) {
  const Tagged input = tagged(spec);
  if (input.tag == "parameter") {
    return WeightSpec{.path = input.value["parameter_name"].text(), .is_parameter = true};
  }
  if (input.tag == "buffer") {
    return WeightSpec{.path = input.value["buffer_name"].text(), .is_persistent = input.value["persistent"].flag()};
  }
  if (input.tag == "tensor_constant") {
    return WeightSpec{.path = input.value["tensor_constant_name"].text(), .is_persistent = false};
  }
  if (input.tag == "custom_obj") {
    fail("'{}' is a pickled object, which Cleave cannot import\n  keep the model's state in tensors",
         input.value["custom_obj_name"].text());
  }
  if (input.tag == "token") {
    fail("it has effect tokens, which Cleave cannot import\n  use the program as it was before run_decompositions");
  }
  if (input.tag != "user_input" && input.tag != "constant_input") {
    refuse_tag(input);
  }
  return std::nullopt;
}

jit::Module import_methods(std::vector<MethodToImport> methods, const ImportOptions& options) {
  const std::vector<Json> programs =
      c10::fmap(methods, [](const MethodToImport& method) { return parse_program(method.program); });
  const Modes modes = options.modes ? *options.modes : modes_in(JsonView(programs.at(0), "program")["graph_module"]);

  const std::shared_ptr<jit::CompilationUnit> unit(new jit::CompilationUnit(), SourceHolder());
  ModuleTree tree(unit, modes.training);
  for (const Json& program : programs) {
    for (const JsonView& call : JsonView(program, "program")["graph_module"]["module_call_graph"].items()) {
      const std::string path = call["fqn"].text();
      tree.module_at(path.substr(0, path.find('@')));  // "@1" marks a module's second call.
    }
  }
  for (const auto& [path, training] : modes.required) {
    tree.module_at(path).setattr("training", training);
  }
  SourceHolder& holder = *std::get_deleter<SourceHolder>(unit);
  for (std::size_t i = 0; i < methods.size(); ++i) {
    const JsonView program(programs[i], "program");
    std::vector<c10::IValue> hinted = MethodBuilder(program, tree, options).build(methods[i], modes);
    if (methods[i].name == "forward") {
      holder.source = {std::move(methods[i].program), std::move(methods[i].sample), std::move(hinted)};
    }
  }
  jit::Module root = tree.module_at("");
  holder.root = root.type().get();
  return root;
}

const Source* source_of(const jit::Module& module) {
  const SourceHolder* holder = std::get_deleter<SourceHolder>(module._ivalue()->compilation_unit());
  return holder != nullptr && holder->root == module.type().get() ? &holder->source : nullptr;
}

}  // namespace cleave::exported
