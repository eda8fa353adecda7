#include "shard/weight_uses.h"

#include <algorithm>
#include <set>

#include "ir/node_kinds.h"
#include "ir/values.h"
#include "shard/editor.h"
#include "shard/host_code.h"

namespace cleave::shard {
namespace {

/// Whether a node asks for something that each shard has in common with the whole.
bool asks_for_kind(const jit::Node* node) {
  static const std::set<std::string_view> kNames{"dtype",        "layout",        "is_floating_point",
                                                 "is_complex",   "is_sparse",     "element_size",
                                                 "is_quantized", "requires_grad", "is_nested"};
  return asks_for_device(node) || kNames.contains(short_name(node));
}

class UseFinder {
 public:
  UseFinder(const MethodAnalysis& method, const at::Tensor& weight, std::size_t dim)
      : method_(method), weight_(weight), dim_(dim) {}

  WeightUses run() && {
    for (const CopyRules::Source& source : method_.copies.sources) {
      if (!holds_storage_of(source.value, weight_)) {
        continue;
      }
      if (source.copyable == nullptr || !source.value.isTensor() || !is_same_view(source.value.toTensor(), weight_) ||
          method_.effects.takes_gradients) {
        block(source.first_reader != nullptr ? source.first_reader : method_.program.graph->return_node());
      } else {
        follow_weight(source.copyable);
      }
    }
    return std::move(uses_);
  }

 private:
  void block(const jit::Node* node) {
    if (uses_.obstacle == nullptr) {
      uses_.obstacle = node;
    }
  }

  /// A number or a flag that follows from constants and from the weight's dtype. Scripted `embedding_bag` asks for
  /// that, to see if its arguments were swapped.
  [[nodiscard]] std::optional<std::int64_t> known(const jit::Value* value) const {
    const jit::Node* const node = value->node();
    if (const c10::IValue constant = jit::toIValue(value).value_or(c10::IValue());
        constant.isInt() || constant.isBool()) {
      return constant.isInt() ? constant.toInt() : static_cast<std::int64_t>(constant.toBool());
    }
    if (node->kind() == prim::dtype && aliases_.contains(node->input())) {
      return static_cast<std::int64_t>(weight_.scalar_type());
    }
    const std::optional<std::int64_t> first =
        node->kind() == prim::If || node->kind() == aten::eq ? known(node->input(0)) : std::nullopt;
    if (!first) {
      return std::nullopt;
    }
    if (node->kind() == prim::If) {
      return known(node->blocks()[*first != 0 ? 0 : 1]->outputs()[value->offset()]);
    }
    const std::optional<std::int64_t> second = known(node->input(1));
    return second ? std::optional<std::int64_t>(first == second) : std::nullopt;
  }

  void follow_weight(jit::Value* value) {
    aliases_.insert(value);
    shapes_[value] = shape_of(weight_.sizes());
    for (const jit::Use& use : real_uses(value)) {
      jit::Node* const user = use.user;
      jit::Node* const branch = user->kind() == prim::Return ? user->owningBlock()->owningNode() : nullptr;
      const auto condition = branch != nullptr && branch->kind() == prim::If ? known(branch->input()) : std::nullopt;
      if (asks_for_shape(user) || asks_for_kind(user)) {
        uses_.queries.push_back(user);
      } else if (condition) {
        uses_.passed_on.push_back(use);
        if (user->owningBlock() == branch->blocks()[*condition != 0 ? 0 : 1]) {
          follow_weight(branch->output(use.offset));
        }
      } else {
        follow_operator(user, value, dim_, {});
      }
    }
  }

  /// The shape of a weight, or of what is made of this one.
  [[nodiscard]] std::optional<Shape> fixed_shape(const jit::Value* value) const {
    if (const auto found = shapes_.find(value); found != shapes_.end()) {
      return found->second;
    }
    const c10::IValue contents = fixed_contents(method_.program, value).value_or(c10::IValue());
    return contents.isTensor() && is_plain(contents.toTensor()) ? std::optional(shape_of(contents.toTensor().sizes()))
                                                                : std::nullopt;
  }

  /// The shards must serve inputs of any rank. So a rule is made for a rank that is only assumed, and then the
  /// dimensions are counted from the end, which holds for all factors with a name.
  [[nodiscard]] std::optional<WeightLink> link_to(jit::Node* node, jit::Value* value, std::size_t dim) const {
    const Facts facts{[&](jit::Value* each) { return fixed_shape(each).value_or(Shape(shapes_.at(value).size(), 1)); },
                      [](jit::Value* /*each*/) { return Size(0); }};
    const auto effect = method_.effects.of.find(node);
    std::optional<Rule> rule = rule_of(node, facts);
    if (!rule || effect == method_.effects.of.end() || effect->second.on_caller || effect->second.draws ||
        std::ranges::any_of(effect->second.operands, &Operand::is_written) || rule->results.size() != 1) {
      return std::nullopt;
    }
    const auto operand =
        std::ranges::find(rule->operands, value, [&](const auto& each) { return each.slot.value(node); });
    if (operand == rule->operands.end() || operand->slot.element != Slot::kDirect || operand->factors[dim] == kWhole) {
      return std::nullopt;
    }
    const std::size_t at = operand - rule->operands.begin();
    const int factor = operand->factors[dim];
    return WeightLink{node, *std::move(rule), at, factor};
  }

  /// Whether the link's other tensors can be cut along with the weight.
  [[nodiscard]] bool can_cut_others(const WeightLink& link, bool is_reader) const {
    for (std::size_t at = 0; at < link.rule.operands.size(); ++at) {
      const Rule::Operand& other = link.rule.operands[at];
      const bool is_cut = std::ranges::count(other.factors, link.factor) > 0;
      const bool is_summed_input = link.cut().kind == Factor::Kind::kSummed && at < link.operand;
      if (other.slot.element != Slot::kDirect ||
          (!fixed_shape(other.slot.value(link.node)) && (!is_reader || (is_cut && !is_summed_input)))) {
        return false;
      }
    }
    return true;
  }

  void follow_operator(jit::Node* node, jit::Value* value, std::size_t dim, std::vector<WeightLink> path) {
    std::optional<WeightLink> link = link_to(node, value, dim);
    if (!link || !seen_.insert(node).second || link->cut().window) {
      block(node);
      return;
    }
    const std::string_view name = link->cut().name;
    const bool is_reader =
        (name.ends_with("feature") || name == "row" || name == "column") && shapes_.at(value).size() >= 2;
    const auto is_fixed = [&](jit::Value* input) {
      return is_tensor(input->type()) || is_literal(input->node()) || is_argument_list(input->node());
    };
    if (!can_cut_others(*link, is_reader) ||
        (!is_reader && (link->rule.adapt || link->cut().kind != Factor::Kind::kKept || !link->rule.applies.is(1) ||
                        !std::ranges::all_of(node->inputs(), is_fixed)))) {
      block(node);
      return;
    }
    const Rule::Result result = link->rule.results.front();
    const std::size_t next_dim = std::ranges::find(result.factors, link->factor) - result.factors.begin();
    path.push_back(*std::move(link));
    if (is_reader) {
      uses_.readers.push_back(std::move(path));
      return;
    }
    shapes_[result.value] = result.shape;
    for (const jit::Use& use : real_uses(result.value)) {
      follow_operator(use.user, result.value, next_dim, path);
    }
  }

  const MethodAnalysis& method_;
  const at::Tensor& weight_;
  std::size_t dim_;
  std::set<const jit::Value*> aliases_;
  std::unordered_map<const jit::Value*, Shape> shapes_;
  std::set<const jit::Node*> seen_;
  WeightUses uses_;
};

}  // namespace

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return is_plain(a) && a.storage().is_alias_of(b.storage()) && a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
         a.strides() == b.strides() && a.storage_offset() == b.storage_offset() && !a.is_conj() && !a.is_neg();
}

bool holds_storage_of(const c10::IValue& value, const at::Tensor& weight) {
  bool holds = false;
  for_each_tensor(value, [&](const at::Tensor& each) {
    holds = holds || (is_plain(each) && each.storage().is_alias_of(weight.storage()));
  });
  return holds;
}

bool WeightUses::splits_a_sum() const {
  return std::ranges::any_of(readers, [](const auto& path) { return path.back().cut().kind == Factor::Kind::kSummed; });
}

WeightUses find_uses(const MethodAnalysis& method, const at::Tensor& weight, std::int64_t dim) {
  return UseFinder(method, weight, static_cast<std::size_t>(dim)).run();
}

}  // namespace cleave::shard
