#include "kernels/lowering.h"

#include <algorithm>
#include <map>
#include <span>

namespace cleave {
namespace {

using Op = Expression::Op;
using Kind = Recipe::Operand::Kind;
using Operands = std::span<const Recipe::Operand>;

bool is_none(const Recipe::Operand& operand) {
  return operand.kind == Kind::kLiteral && operand.literal.isNone();
}

std::optional<double> literal_number(const Recipe::Operand& operand) {
  const bool is_number = operand.kind == Kind::kLiteral && (operand.literal.isInt() || operand.literal.isDouble());
  return is_number ? std::optional(operand.literal.toScalar().toDouble()) : std::nullopt;
}

bool is_tensor_operand(const Recipe::Operand& operand) {
  return operand.kind == Kind::kTensor || operand.kind == Kind::kResult;
}

class Lowerer {
 public:
  std::optional<Expression> run(const Recipe& recipe) && {
    for (const Recipe::Operation& operation : recipe.operations) {
      const bool has_out = operation.op.find("out", operation.op.find('.')) != std::string::npos;
      const std::size_t term = has_out || operation.operands.empty() || operation.results > 1
                                   ? refuse()
                                   : lower(operation.name(), operation.operands);
      if (is_in_place(operation.op) && lowers_) {
        const std::size_t target = value(operation.operands[0]);
        result_.terms[term].overwrites = target;
      }
      if (!lowers_) {
        return std::nullopt;
      }
      operations_.push_back(term);
    }
    for (const std::size_t output : recipe.outputs) {
      result_.outputs.push_back(operations_[output]);
    }
    return std::move(result_);
  }

 private:
  std::size_t refuse() {
    lowers_ = false;
    return 0;
  }

  std::size_t value(const Recipe::Operand& operand) {
    if (operand.kind == Kind::kResult) {
      return operations_[operand.index];
    }
    if (operand.kind == Kind::kTensor) {
      const auto [found, is_new] = tensors_.try_emplace(operand.index, result_.terms.size());
      return is_new ? result_.add({.op = Op::kTensor, .input = operand.index}) : found->second;
    }
    const std::optional<double> literal = literal_number(operand);
    if (operand.kind == Kind::kList || (operand.kind == Kind::kLiteral && !literal)) {
      return refuse();
    }
    const bool is_int = operand.kind == Kind::kInt || operand.literal.isInt();
    result_.numbers.push_back({literal, is_int, operand.index});
    return result_.add(
        {.op = Op::kNumber, .input = result_.numbers.size() - 1, .dtype = is_int ? c10::kLong : c10::kDouble});
  }

  std::size_t apply(Op op, Operands operands) {
    std::vector<std::size_t> terms;
    for (const Recipe::Operand& each : operands) {
      terms.push_back(value(each));
    }
    return std::ranges::any_of(operands, is_tensor_operand) ? result_.add({op, std::move(terms)}) : refuse();
  }

  std::size_t lower(std::string_view name, Operands operands) {
    static const std::map<std::pair<std::string_view, std::size_t>, Op> kPlain{
        // clang-format off
        {{"mul", 2}, Op::kMul}, {{"div", 2}, Op::kDiv}, {{"true_divide", 2}, Op::kDiv},
        {{"minimum", 2}, Op::kMinimum}, {{"maximum", 2}, Op::kMaximum},
        {{"eq", 2}, Op::kEq}, {{"ne", 2}, Op::kNe}, {{"lt", 2}, Op::kLt}, {{"le", 2}, Op::kLe}, {{"gt", 2}, Op::kGt},
        {{"ge", 2}, Op::kGe}, {{"where", 3}, Op::kWhere},
        {{"neg", 1}, Op::kNeg}, {{"abs", 1}, Op::kAbs}, {{"square", 1}, Op::kSquare},
        {{"reciprocal", 1}, Op::kReciprocal}, {{"sqrt", 1}, Op::kSqrt}, {{"rsqrt", 1}, Op::kRsqrt},
        {{"exp", 1}, Op::kExp}, {{"log", 1}, Op::kLog}, {{"tanh", 1}, Op::kTanh}, {{"erf", 1}, Op::kErf},
        {{"sigmoid", 1}, Op::kSigmoid}, {{"relu", 1}, Op::kRelu}, {{"silu", 1}, Op::kSilu},
        {{"hardswish", 1}, Op::kHardSwish}, {{"hardsigmoid", 1}, Op::kHardSigmoid}, {{"mish", 1}, Op::kMish},
        // clang-format on
    };
    const std::size_t count = operands.size();
    if (const auto found = kPlain.find({name, count}); found != kPlain.end()) {
      return apply(found->second, operands);
    }
    if ((name == "add" || name == "sub" || name == "rsub") && count == 3) {
      return sum(operands[name == "rsub" ? 1 : 0], operands[name == "rsub" ? 0 : 1], operands[2],
                 name == "add" ? 1 : -1);
    }
    if (name == "gelu" && count == 2 && (operands[1].literal == "none" || operands[1].literal == "tanh")) {
      return apply(operands[1].literal == "tanh" ? Op::kGeluTanh : Op::kGelu, operands.first(1));
    }
    if (name == "masked_fill" && count == 3 && is_tensor_operand(operands[0]) && !is_tensor_operand(operands[2])) {
      const std::size_t filled = apply(Op::kWhere, std::array{operands[1], operands[2], operands[0]});
      return lowers_ ? result_.add({Op::kCastLike, {filled, value(operands[0])}}) : filled;
    }
    if (name == "relu6" && count == 1) {
      const std::array<Recipe::Operand, 2> limits{{{.literal = 0}, {.literal = 6}}};
      return clamp(operands[0], limits[0], limits[1]);
    }
    if (name == "leaky_relu" && count == 2 && is_tensor_operand(operands[0]) && !is_tensor_operand(operands[1])) {
      const std::size_t is_positive = apply(Op::kGt, std::array{operands[0], Recipe::Operand{.literal = 0}});
      return result_.add({Op::kWhere, {is_positive, value(operands[0]), apply(Op::kMul, operands)}});
    }
    if (name == "elu" && count == 4 &&
        std::ranges::all_of(operands.subspan(1), [](const auto& each) { return literal_number(each) == 1; })) {
      return apply(Op::kElu, operands.first(1));
    }
    if (name == "softplus" && count == 3 && literal_number(operands[1]) == 1 && literal_number(operands[2]) == 20) {
      return apply(Op::kSoftplus, operands.first(1));
    }
    if (name == "pow" && count == 2) {
      return power(operands);
    }
    if ((name == "clamp" || name == "clip" || name == "hardtanh") && count == 3) {
      return clamp(operands[0], operands[1], operands[2]);
    }
    if ((name == "clamp_min" || name == "clamp_max") && count == 2) {
      return name == "clamp_min" ? clamp(operands[0], operands[1], {}) : clamp(operands[0], {}, operands[1]);
    }
    if (name == "to" && count == 5 && operands[1].literal.isInt() && is_none(operands[4])) {
      return cast(operands[0], operands[1].literal.toInt());
    }
    return (name == "layer_norm" || name == "group_norm") && count == 6 ? norm(name, operands) : refuse();
  }

  std::size_t sum(const Recipe::Operand& first, const Recipe::Operand& second, const Recipe::Operand& alpha,
                  double sign) {
    const std::optional<double> factor = literal_number(alpha);
    if (!factor) {
      return refuse();
    }
    const std::array operands{first, second, Recipe::Operand{.literal = sign * *factor}};
    return factor == 1 ? apply(sign > 0 ? Op::kAdd : Op::kSub, Operands(operands).first(2))
                       : apply(Op::kAddScaled, operands);
  }

  /// ATen has these exponents as special cases, which differ from `pow` at the infinities and in speed.
  std::size_t power(Operands operands) {
    static const std::map<double, Op> kSpecial{{2, Op::kSquare},      {0.5, Op::kSqrt}, {-0.5, Op::kRsqrt},
                                               {-1, Op::kReciprocal}, {3, Op::kSquare}, {-2, Op::kSquare}};
    const std::optional<double> exponent = literal_number(operands[1]);
    if (!exponent && !is_tensor_operand(operands[1])) {
      return refuse();
    }
    const auto special = exponent && !std::isnan(*exponent) ? kSpecial.find(*exponent) : kSpecial.end();
    if (special == kSpecial.end()) {
      return apply(Op::kPow, operands);
    }
    const std::size_t first = apply(special->second, operands.first(1));
    if (!lowers_) {
      return first;
    }
    result_.terms[first].is_power = exponent != 2 && exponent != 3 && exponent != -1;
    if (exponent == 3) {
      return result_.add({Op::kMul, {first, value(operands[0])}});
    }
    return exponent == -2 ? result_.add({Op::kReciprocal, {first}}) : first;
  }

  std::size_t clamp(const Recipe::Operand& input, const Recipe::Operand& low, const Recipe::Operand& high) {
    if (!is_tensor_operand(input) || (is_none(low) && is_none(high))) {
      return refuse();
    }
    if (is_tensor_operand(low) && is_tensor_operand(high)) {
      return apply(Op::kClamp, std::array{input, low, high});
    }
    const Op at_least = is_tensor_operand(low) ? Op::kMaximum : Op::kAtLeast;
    const std::size_t raised = is_none(low) ? value(input) : result_.add({at_least, {value(input), value(low)}});
    return is_none(high) ? raised
                         : result_.add({is_tensor_operand(high) ? Op::kMinimum : Op::kAtMost, {raised, value(high)}});
  }

  std::size_t cast(const Recipe::Operand& input, std::int64_t code) {
    for (const c10::ScalarType dtype : {c10::kFloat, c10::kDouble, c10::kBFloat16, c10::kHalf, c10::kBool}) {
      if (code == static_cast<std::int64_t>(dtype) && is_tensor_operand(input)) {
        return result_.add({.op = Op::kCast, .operands = {value(input)}, .dtype = dtype});
      }
    }
    return refuse();
  }

  std::size_t norm(std::string_view name, Operands operands) {
    const auto is_parameter = [](const Recipe::Operand& each) { return each.kind == Kind::kTensor || is_none(each); };
    const auto parameter = [](const Recipe::Operand& each) {
      return is_none(each) ? std::nullopt : std::optional(each.index);
    };
    const c10::IValue& extent = operands[1].literal;
    const std::optional<double> epsilon = literal_number(operands[4]);
    if (result_.norm || !is_parameter(operands[2]) || !is_parameter(operands[3]) || !epsilon ||
        !(name == "layer_norm" ? extent.isIntList() && !extent.toIntList().empty()
                               : extent.isInt() && extent.toInt() > 0)) {
      return refuse();
    }
    const std::size_t term = apply(Op::kNorm, operands.first(1));
    result_.norm = {term,
                    parameter(operands[2]),
                    parameter(operands[3]),
                    *epsilon,
                    extent.isInt() ? std::vector<std::int64_t>() : extent.toIntVector(),
                    extent.isInt() ? extent.toInt() : 0};
    return term;
  }

  Expression result_;
  bool lowers_ = true;
  std::vector<std::size_t> operations_;
  std::map<std::size_t, std::size_t> tensors_;
};

}  // namespace

std::optional<Expression> lower(const Recipe& recipe) {
  return Lowerer().run(recipe);
}

bool is_in_place(std::string_view op) {
  return op.substr(0, op.find('.')).ends_with('_');
}

}  // namespace cleave
