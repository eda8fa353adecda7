#include "export/translator.h"

#include <algorithm>

#include "ir/values.h"
#include "support/fail.h"
#include "support/interrupt.h"

namespace cleave::exported {
namespace {

/// Gives the nodes after `before`, up to the insertion point, a line of the listing unless they have one.
void set_lines(jit::Node* before, const jit::Node* end, const jit::SourceRange& line) {
  for (jit::Node* node = before->next(); node != end; node = node->next()) {
    if (!Listing::is_line(node->sourceRange())) {
      node->setSourceRange(line);
      for (jit::Block* block : node->blocks()) {
        set_lines(block->param_node(), block->return_node(), line);
      }
    }
  }
}

}  // namespace

std::optional<std::string> region_kind(const JsonView& node) {
  constexpr std::string_view kPrefix = "torch.ops.higher_order.";
  const std::string target = node["target"].text();
  return target.starts_with(kPrefix) ? std::optional(target.substr(kPrefix.size())) : std::nullopt;
}

bool is_wrapper(const std::string& kind) {
  return kind == "wrap_with_set_grad_enabled" || kind == "wrap_with_autocast";
}

Values Translator::translate(const JsonView& source, Bindings& bindings) {
  for (const JsonView& node : source["nodes"].items()) {
    check_interrupt();
    const std::optional<std::string> kind = region_kind(node);
    if (graph_.insertPoint() == graph_.return_node() && !(kind && is_wrapper(*kind))) {
      calls_.enter(node);
    }
    jit::Node* before = graph_.insertPoint()->prev();
    if (kind) {
      bindings.bind_all(node["outputs"], emit_region(node, *kind, bindings));
    } else {
      operators_.emit(node, bindings);
      if (graph_.insertPoint() != graph_.return_node()) {
        ModuleCalls::join_module_of_weight(graph_.insertPoint()->prev());
      }
    }
    set_lines(before, graph_.insertPoint(), listing_.line_of(node));
  }
  return c10::fmap(source["outputs"].items(), [&](const JsonView& output) { return bindings.read(output); });
}

Body Translator::body_of(const JsonView& argument) {
  return [this, source = argument["as_graph"]["graph"]](const Values& inputs) {
    Bindings bindings(graph_, source, location_);
    bindings.bind_all(source["inputs"], inputs);
    return translate(source, bindings);
  };
}

Values Translator::emit_region(const JsonView& node, const std::string& kind, const Bindings& bindings) {
  const std::vector<JsonView> arguments =
      c10::fmap(node["inputs"].items(), [](const JsonView& each) { return each["arg"]; });
  const auto at = [&](std::size_t index) {
    if (index >= arguments.size()) {
      fail("{} has too few arguments for {}", node.place(), kind);
    }
    return arguments[index];
  };
  const auto list = [&](std::size_t index) { return bindings.read_items(at(index)); };
  const auto from = [&](std::size_t first) {
    Values values;
    for (std::size_t index = first; index < arguments.size(); ++index) {
      std::ranges::copy(list(index), std::back_inserter(values));
    }
    return values;
  };
  if (kind == "cond") {
    return emit_cond(bindings.read(at(0)), body_of(at(1)), body_of(at(2)), list(3));
  }
  if (kind == "while_loop") {
    return emit_while_loop(graph_, body_of(at(0)), body_of(at(1)), list(2), list(3));
  }
  if (kind == "scan") {
    return emit_scan(body_of(at(0)), list(1), list(2), list(3));
  }
  if (kind == "map_impl") {
    return emit_scan(body_of(at(0)), {}, list(1), list(2));
  }
  if (!is_wrapper(kind)) {
    const bool is_from_decomposing = kind.starts_with("auto_functionalized") || kind == "with_effects";
    fail("it uses the higher-order operator {}, which Cleave cannot import\n  {}", kind,
         is_from_decomposing ? "use the program as it was before run_decompositions"
                             : "write that part with plain operators, cond, while_loop, scan or map");
  }
  const OperatorEmitter::Context outer = operators_.context;
  Values results;
  if (kind == "wrap_with_autocast") {
    operators_.context.autocast[c10::Device(at(0)["as_string"].text()).type()] = at(2)["as_bool"].flag();
    results = body_of(at(4))(from(5));
  } else {
    results = at(0)["as_bool"].flag() ? body_of(at(1))(from(2)) : emit_no_grad(body_of(at(1)), from(2));
  }
  operators_.context = outer;
  return results;
}

/// Switching the grad mode would tie the block to one thread, and leave the mode off after an exception. Detaching what
/// the block makes, and what it writes to, gives the same gradients.
Values Translator::emit_no_grad(const Body& body, const Values& operands) {
  for (const jit::Value* operand : operands) {
    operators_.context.outside_no_grad.insert(operators_.base_of(operand));
  }
  return c10::fmap(body(operands), [&](jit::Value* result) {
    const bool is_new = is_tensor(result->type()) && std::ranges::count(operands, result) == 0;
    return is_new ? graph_.insert(aten::detach, {result}) : result;
  });
}

}  // namespace cleave::exported
