// The rules of pointwise operators, norms, reductions, products, lookups and attention.

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "ir/node_kinds.h"
#include "ir/values.h"
#include "shard/rule_builder.h"
#include "support/text.h"

namespace cleave::shard {
namespace {

/// The other tensors only lend their dtype, or are not cut.
void unary(RuleBuilder& b) {
  b.add_result(b.keep_all_but(), b.shape());
}

void dropout(RuleBuilder& b) {
  b.rule.applies = equal(b.number("train"), 0);
  unary(b);
}

/// The operator has a weight for each channel.
void by_channel(RuleBuilder& b) {
  b.rule.applies = equal(b.number("training"), 0);
  b.add_result(b.keep_all_but({1}), b.shape());
}

void along_one_dim(RuleBuilder& b) {
  b.add_result(b.keep_all_but({b.dim("dim")}), b.shape());
}

void keep_leading(RuleBuilder& b, std::size_t count) {
  std::vector<std::size_t> rest;
  for (std::size_t dim = count; dim < b.rank(); ++dim) {
    rest.push_back(dim);
  }
  b.add_result(b.keep_all_but(rest), b.shape());
}

void layer_norm(RuleBuilder& b) {
  const std::size_t normalised = b.numbers("normalized_shape").size();
  require(normalised <= b.rank());
  keep_leading(b, b.rank() - normalised);
}

void by_batch(RuleBuilder& b) {
  keep_leading(b, 1);
}

void instance_norm(RuleBuilder& b) {
  require(b.argument("running_mean") == nullptr);
  by_batch(b);
}

void reduction(RuleBuilder& b) {
  const std::vector<std::size_t> reduced = b.dims("dim");
  std::vector<int> factors = b.keep_all_but(reduced);
  if (b.constant("keepdim") == 0) {
    std::erase(factors, kWhole);
  }
  b.add_result(factors);
}

void product_of(RuleBuilder& b, std::string_view equation) {
  const std::map<char, int> letters = b.einsum(equation);
  b.rule.factors[letters.at('i')].name = "input feature";
  b.rule.factors[letters.at('o')].name = "output feature";
}

void linear(RuleBuilder& b) {
  product_of(b, "*i,oi,?o->*o");
}

void matmul(RuleBuilder& b) {
  product_of(b, b.rank(0) == 1 ? "i,*io->*o" : "*mi,*io->*mo");
}

void addmm(RuleBuilder& b) {
  product_of(b, "?*mo,*mi,*io->*mo");
}

void einsum(RuleBuilder& b) {
  const std::string given = jit::constant_as<std::string>(b.node->input(0)).value_or("");
  const std::string equation = replaced(replaced(given, " ", ""), "...", "*");
  require(equation.find("->") != std::string::npos &&
          std::ranges::count(equation, ',') + 1 == std::ssize(b.rule.operands));
  for (std::size_t at = equation.find('*', 1); at != std::string::npos; at = equation.find('*', at + 1)) {
    require(equation[at - 1] == ',' || equation[at - 1] == '>');
  }
  require(equation.find('*') == std::string::npos || equation.find(">*") != std::string::npos);
  b.einsum(equation, 1);
  for (Factor& factor : b.rule.factors) {
    factor.broadcasts = true;
  }
  const std::vector<int> factors = b.result().factors;
  b.rule.results.clear();
  b.add_result(factors);
}

/// Names the factors of a table. Counting how often a row is used takes the real indices, which a shard does not get.
void name_table(RuleBuilder& b, int rows, int columns) {
  b.rule.factors[rows] = {.kind = Factor::Kind::kLookup, .name = "row"};
  b.rule.factors[columns].name = "column";
  if (b.constant("scale_grad_by_freq") != 0) {
    b.forbid(rows);
    std::ranges::for_each(b.rule.operands[1].factors, [&](int factor) { b.forbid(factor); });
  }
}

void embedding(RuleBuilder& b) {
  const std::map<char, int> letters = b.einsum("rc,*->*c");
  name_table(b, letters.at('r'), letters.at('c'));
}

void embedding_bag(RuleBuilder& b) {
  require(b.rank(0) == 2 && b.rank(2) > 0);
  const std::vector<int> table = b.keep_all_but();
  b.add_result({kWhole, table[1]}).shape[0] = b.shape(2)[0] - b.number("include_last_offset");
  name_table(b, table[0], table[1]);
  if (b.argument("padding_idx") != nullptr) {  // A bag leaves that row out, which it knows by the real indices.
    b.forbid(table[0]);
  }
}

/// Only the first query of all may see just one key. So a later piece gets a mask, and the keys that it can see.
void mask_earlier_keys(PieceCall& call) {
  jit::Graph& graph = call.graph();
  const Size end = call.first + call.length;
  for (const char* name : {"key", "value"}) {
    call.argument(name) = emit_slice(call.argument(name), -2, 0, end);
  }
  const Size keys = Size::of(graph.insert(aten::size, {call.argument("key"), -2}));
  jit::Value* const hidden = graph.insert(
      c10::Symbol::aten("new_full"),
      {call.argument("query"), emit_list(graph, {call.length, keys}), -std::numeric_limits<double>::infinity()});
  call.argument("attn_mask") = graph.insert(c10::Symbol::aten("triu_"), {hidden, (call.first + 1).emit(graph)});
  call.argument("is_causal") = graph.insertConstant(false);
}

void attention(RuleBuilder& b) {
  require(jit::constant_as<double>(b.argument("dropout_p")) == 0.0);
  const std::map<char, int> letters = b.einsum("*hqe,*hke,*hkv,?*hqk->*hqv");
  for (const char letter : {'e', 'k', 'v'}) {
    b.forbid(letters.at(letter));
  }
  const int queries = letters.at('q');
  b.rule.factors[queries].name = "query";
  b.rule.factors[letters.at('h')] = {.name = "head", .broadcasts = true, .grouped = b.constant("enable_gqa") != 0};
  // Keys, values or a mask that widen the result beyond the queries are left to the whole operator.
  const Shape& query = b.shape(0);
  require(query.size() == b.result().shape.size());
  for (const Rule::Operand& operand : b.rule.operands) {
    if (operand.shape.size() >= 3) {
      b.rule.applies = b.rule.applies * at_least(query.end()[-3], operand.shape.end()[-3]);
    }
  }
  if (b.constant("is_causal") != 0) {
    require(b.argument("attn_mask") == nullptr);
    b.rule.factors[queries].is_ordered = true;
    b.rule.adapt = [queries](PieceCall& call) {
      if (call.factor == queries) {
        mask_earlier_keys(call);
      }
    };
  }
}

}  // namespace

void pointwise(RuleBuilder& b) {
  const std::size_t inputs = b.node->inputs().size();
  require(!b.rule.operands.empty() && b.rule.operands.back().slot.element == Slot::kDirect);
  b.einsum(fmt::format("{}->*", fmt::join(std::string(inputs, '*'), ",")));
}

Entries arithmetic_entries() {
  // clang-format off
  return {
      {pointwise, {"masked_fill", "where", "__and__", "__or__", "__xor__", "floor_divide", "clamp"}},
      {unary, {"to", "_to_copy", "type_as", "contiguous", "clone", "detach", "alias", "zeros_like", "ones_like",
               "full_like", "relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus",
               "hardswish", "hardsigmoid", "hardtanh", "log_sigmoid", "threshold", "square"}},
      {dropout, {"dropout", "feature_dropout", "alpha_dropout"}},
      {by_channel, {"batch_norm", "_native_batch_norm_legit_no_training", "prelu"}},
      {along_one_dim, {"softmax", "log_softmax", "_softmax", "_log_softmax", "_safe_softmax", "cumsum"}},
      {layer_norm, {"layer_norm", "native_layer_norm", "rms_norm"}},
      {by_batch, {"group_norm"}},
      {instance_norm, {"instance_norm"}},
      {reduction, {"sum", "mean", "var", "std", "amax", "amin", "argmax", "argmin", "logsumexp", "any", "all", "norm",
                   "linalg_vector_norm"}},
      {linear, {"linear"}},
      {matmul, {"matmul", "mm", "bmm"}},
      {addmm, {"addmm", "baddbmm"}},
      {einsum, {"einsum"}},
      {embedding, {"embedding"}},
      {embedding_bag, {"embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"}},
      {attention, {"scaled_dot_product_attention"}},
  };
  // clang-format on
}

}  // namespace cleave::shard
