#include "shard/decompositions.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/jit.h>

#include <algorithm>

#include "ir/builder.h"
#include "ir/inline_calls.h"
#include "ir/node_kinds.h"
#include "support/fail.h"

namespace cleave::shard {
namespace {

constexpr const char* kLayersSource = R"(
def heads_of(x: Tensor, weight: Tensor, bias: Tensor, part: int, width: int, heads: int) -> Tensor:
  projected = torch.linear(x, weight.narrow(0, part * width, width), bias.narrow(0, part * width, width))
  return projected.unflatten(2, [heads, -1]).transpose(1, 2)

def attend(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, weight: Tensor, bias: Tensor,
           out_weight: Tensor, out_bias: Tensor) -> Tensor:
  keys = heads_of(key, weight, bias, 1, width, heads)
  values = heads_of(value, weight, bias, 2, width, heads)
  queries = heads_of(query, weight, bias, 0, width, heads)
  attended = torch.scaled_dot_product_attention(queries, keys, values)
  return torch.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)

def lstm_direction(x: Tensor, hidden: Tensor, cell: Tensor, input_weight: Tensor, hidden_weight: Tensor,
                   input_bias: Optional[Tensor], hidden_bias: Optional[Tensor], time: int, backwards: int):
  from_input = torch.linear(x, input_weight, input_bias)
  steps = x.size(time)
  outputs: List[Tensor] = []
  for step in range(steps):
    gates = torch.linear(hidden, hidden_weight, hidden_bias) + from_input.select(time, step + backwards * (steps - 1 - 2 * step))
    admit, forget, update, show = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * update.tanh()
    hidden = show.sigmoid() * cell.tanh()
    outputs.insert(step * (1 - backwards), hidden)
  return torch.stack(outputs), hidden, cell
)";

/// Emits a function of `kLayersSource`, and returns its results.
std::vector<jit::Value*> emit_layer(const char* name, const std::vector<jit::Value*>& arguments) {
  static const auto* const unit = new std::shared_ptr(jit::compile(kLayersSource));
  const Inlined layer = inline_calls(*jit::toGraphFunction((*unit)->get_function(name)).graph(), {});
  jit::Graph& graph = *arguments.front()->owningGraph();
  jit::Node* const before = graph.insertPoint()->prev();
  jit::Value* const result = jit::insertGraph(graph, *layer.graph, arguments).front();
  for (jit::Node* node = before->next(); node != graph.insertPoint(); node = node->next()) {
    node->setScope(graph.current_scope());
    for (jit::Block* block : node->blocks()) {
      for_each_node(block, [&](jit::Node* inner) { inner->setScope(graph.current_scope()); });
    }
  }
  return result->node()->kind() == prim::TupleConstruct ? result->node()->inputs().vec() : std::vector{result};
}

std::optional<bool> flag(jit::Node* node, const char* name) {
  return jit::constant_as<bool>(node->namedInput(name));
}

std::vector<jit::Value*> named_inputs(jit::Node* node, std::vector<jit::Value*> first,
                                      const std::vector<const char*>& names) {
  for (const char* name : names) {
    first.push_back(node->namedInput(name));
  }
  return first;
}

std::vector<jit::Value*> emit_attention(jit::Node* node) {
  return emit_layer("attend", node->inputs().slice(0, 9).vec());
}

std::vector<jit::Value*> emit_encoder_layer(jit::Node* node) {
  jit::Graph& graph = *node->owningGraph();
  const auto input = [&](const std::string& name) { return node->namedInput(name); };
  const auto normed = [&](jit::Value* x, const std::string& number) {
    jit::Value* const width = graph.insertNode(graph.createList(c10::IntType::get(), {input("embed_dim")}))->output();
    return graph.insert(aten::layer_norm,
                        {x, width, input("norm_weight_" + number), input("norm_bias_" + number), input("eps")});
  };
  const auto attend = [&](jit::Value* x) {
    return emit_layer("attend",
                      named_inputs(node, {x, x, x},
                                   {"embed_dim", "num_heads", "qkv_weight", "qkv_bias", "proj_weight", "proj_bias"}))
        .front();
  };
  const auto feed_forward = [&](jit::Value* x) {
    jit::Value* const wide = graph.insert(aten::linear, {x, input("ffn_weight_1"), input("ffn_bias_1")});
    jit::Value* const active = graph.insert(flag(node, "use_gelu") == true ? aten::gelu : aten::relu, {wide});
    return graph.insert(aten::linear, {active, input("ffn_weight_2"), input("ffn_bias_2")});
  };
  const auto residual = [&](jit::Value* x, const std::string& number, const auto& block) {
    if (flag(node, "norm_first") == true) {
      return graph.insert(aten::add, {x, block(normed(x, number))});
    }
    return normed(graph.insert(aten::add, {x, block(x)}), number);
  };
  return {residual(residual(input("src"), "1", attend), "2", feed_forward)};
}

std::vector<jit::Value*> emit_lstm(jit::Node* node) {
  jit::Graph& graph = *node->owningGraph();
  const auto joined = [&](c10::Symbol how, const std::vector<jit::Value*>& parts, std::int64_t dim) {
    return graph.insert(how, {graph.insertNode(graph.createList(c10::TensorType::get(), parts))->output(), dim});
  };
  const std::vector<jit::Value*> states = node->input(1)->node()->inputs().vec();
  const std::vector<jit::Value*> weights = node->input(2)->node()->inputs().vec();
  const std::size_t each = flag(node, "has_biases") == true ? 4 : 2;
  const std::int64_t directions = flag(node, "bidirectional") == true ? 2 : 1;
  const std::int64_t given_time = flag(node, "batch_first") == true ? 1 : 0;
  jit::Value* x = node->input(0);
  std::vector<jit::Value*> outputs;
  std::vector<jit::Value*> hidden;
  std::vector<jit::Value*> cells;
  for (std::int64_t at = 0; at * each < weights.size(); ++at) {
    std::vector<jit::Value*> arguments{x, graph.insert(aten::select, {states[0], 0, at}),
                                       graph.insert(aten::select, {states[1], 0, at})};
    for (std::size_t weight = 0; weight < 4; ++weight) {
      arguments.push_back(weight < each ? weights[(at * each) + weight] : graph.insertConstant({}));
    }
    arguments.insert(arguments.end(),
                     {graph.insertConstant(at < directions ? given_time : 0), graph.insertConstant(at % directions)});
    const std::vector<jit::Value*> results = emit_layer("lstm_direction", arguments);
    outputs.push_back(results[0]);
    hidden.push_back(results[1]);
    cells.push_back(results[2]);
    if (std::ssize(outputs) == directions) {
      x = directions == 1 ? outputs.front() : joined(aten::cat, outputs, 2);
      outputs.clear();
    }
  }
  return {given_time == 1 ? graph.insert(aten::transpose, {x, 0, 1}) : x, joined(aten::stack, hidden, 0),
          joined(aten::stack, cells, 0)};
}

/// Not one with projections, packed sequences or dropout.
bool is_plain_lstm(jit::Node* node) {
  if (node->schema().overload_name() != "input" || !is_argument_list(node->input(1)->node()) ||
      !is_argument_list(node->input(2)->node()) || !flag(node, "has_biases") || !flag(node, "bidirectional") ||
      !flag(node, "batch_first")) {
    return false;
  }
  const std::int64_t layers = jit::constant_as<std::int64_t>(node->namedInput("num_layers")).value_or(0);
  const std::int64_t weights =
      layers * (flag(node, "has_biases") == true ? 4 : 2) * (flag(node, "bidirectional") == true ? 2 : 1);
  return std::ssize(node->input(2)->node()->inputs()) == weights && node->input(1)->node()->inputs().size() == 2 &&
         (flag(node, "train") == false || jit::constant_as<double>(node->namedInput("dropout")) == 0.0);
}

using Decomposition = std::vector<jit::Value*> (*)(jit::Node*);

/// With a mask, the layers give other results than the fused kernel for a row that is masked entirely.
Decomposition decomposition_of(jit::Node* node) {
  const std::string_view name = short_name(node);
  if (name == "_native_multi_head_attention") {
    return node->namedInput("mask")->mustBeNone() && !node->output(1)->hasUses() ? emit_attention : nullptr;
  }
  if (name == "_transformer_encoder_layer_fwd") {
    const bool is_fixed = flag(node, "use_gelu").has_value() && flag(node, "norm_first").has_value();
    return node->namedInput("mask")->mustBeNone() && is_fixed ? emit_encoder_layer : nullptr;
  }
  return name == "lstm" && is_plain_lstm(node) ? emit_lstm : nullptr;
}

}  // namespace

bool can_be_decomposed(const MethodAnalysis& method, jit::Node* node) {
  return decomposition_of(node) != nullptr && !method.effects.of.at(node).on_caller && !method.effects.takes_gradients;
}

void apply_decompositions(Editor& editor, const std::vector<std::string>& nodes) {
  for (const std::string& name : nodes) {
    jit::Node* const node = editor.node_named(name);
    if (!can_be_decomposed(editor.method_of(node), node)) {
      fail("the plan decomposes {}, which has no decomposition\n  plan again, and leave the cuts as they are", name);
    }
    const jit::WithInsertPoint point(node->next());
    const jit::WithCurrentScope scope = editor.emit_for(node);
    const std::vector<jit::Value*> results = decomposition_of(node)(node);
    for (std::size_t at = 0; at < results.size(); ++at) {
      node->output(at)->replaceAllUsesWith(results[at]);
    }
    editor.destroy(node);
  }
}

}  // namespace cleave::shard
