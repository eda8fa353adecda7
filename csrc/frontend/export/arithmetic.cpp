#include "export/arithmetic.h"

#include <torch/csrc/jit/frontend/parser.h>

#include <algorithm>
#include <map>

#include "support/fail.h"
#include "support/text.h"

namespace cleave::exported {
namespace {

/// The parser and the emitter recurse, so a longer or deeper expression could overflow the stack.
constexpr std::size_t kLongestExpression = 10'000;
constexpr int kDeepestExpression = 500;

bool is_number(const jit::Value* value) {
  const c10::TypeKind kind = value->type()->kind();
  return kind == c10::TypeKind::IntType || kind == c10::TypeKind::FloatType || kind == c10::TypeKind::BoolType;
}

/// "torch.sym_max", "max" and "Max" all give "max".
std::string bare_name(const std::string& function) {
  const std::string name = lower_case(function.substr(function.rfind('.') + 1));
  return replaced(replaced(name, "_", ""), "sym", "");
}

jit::Value* emit_select(jit::Value* condition, jit::Value* yes, jit::Value* no) {
  jit::Graph& graph = *condition->owningGraph();
  no = emit_number_as(no, yes->type());
  jit::Node* node = graph.insertNode(graph.create(prim::If, {emit_number_as(condition, c10::BoolType::get())}));
  node->addBlock()->registerOutput(yes);
  node->addBlock()->registerOutput(no);
  return node->output()->setType(yes->type());
}

std::string dotted_name(const jit::Expr& callee) {
  if (callee.kind() == '.') {
    return dotted_name(jit::Select(callee).value()) + "." + jit::Select(callee).selector().name();
  }
  return jit::Var(callee).name().name();
}

class ExpressionEmitter {
 public:
  ExpressionEmitter(jit::Graph& graph, const Variables& variables) : graph_(graph), variables_(variables) {}

  jit::Value* emit(const jit::Expr& expression, int depth) {
    TORCH_CHECK(depth < kDeepestExpression, "it is nested too deep");
    if (const std::optional<std::vector<std::string>> path = path_of(expression)) {
      return variables_(*path);
    }
    const auto emit_each = [&](const jit::TreeList& trees) {
      std::vector<jit::Value*> values;
      for (const jit::TreeRef& tree : trees) {
        values.push_back(emit(jit::Expr(tree), depth + 1));
      }
      return values;
    };
    switch (expression.kind()) {
      case jit::TK_CONST: {
        const jit::Const number(expression);
        return graph_.insertConstant(number.isIntegral() ? c10::IValue(number.asIntegral()) : number.asFloatingPoint());
      }
      case jit::TK_TRUE:
      case jit::TK_FALSE:
        return graph_.insertConstant(expression.kind() == jit::TK_TRUE);
      case jit::TK_APPLY: {
        const jit::Apply call(expression);
        const std::string function = dotted_name(call.callee());
        if (function == "Symbol" && !call.inputs().empty()) {
          return variables_({jit::StringLiteral(call.inputs()[0]).text()});
        }
        return emit_arithmetic(function, emit_each(call.inputs().tree()->trees()));
      }
      default:
        return emit_arithmetic(function_for(expression.kind()), emit_each(expression.tree()->trees()));
    }
  }

 private:
  static std::string function_for(int token) {
    // clang-format off
    static const std::map<int, const char*> kFunctions{
        {'+', "add"}, {'-', "sub"}, {'*', "mul"}, {'/', "truediv"}, {'%', "mod"}, {'<', "lt"}, {'>', "gt"},
        {'&', "and"}, {'|', "or"}, {'^', "xor"}, {jit::TK_FLOOR_DIV, "floordiv"}, {jit::TK_POW, "pow"},
        {jit::TK_EQ, "eq"}, {jit::TK_NE, "ne"}, {jit::TK_LE, "le"}, {jit::TK_GE, "ge"}, {jit::TK_AND, "and"},
        {jit::TK_OR, "or"}, {jit::TK_NOT, "not"}, {jit::TK_UNARY_MINUS, "neg"}, {jit::TK_LSHIFT, "lshift"},
        {jit::TK_RSHIFT, "rshift"}, {jit::TK_IF_EXPR, "ite"}};
    // clang-format on
    const auto found = kFunctions.find(token);
    return found == kFunctions.end() ? jit::kindToString(token) : found->second;
  }

  /// The keys and attributes that lead from `L`, the guards' name for the arguments. Nothing for any other expression.
  static std::optional<std::vector<std::string>> path_of(jit::Expr expression) {
    std::vector<std::string> path;
    while (expression.kind() != jit::TK_VAR) {
      if (expression.kind() == jit::TK_SUBSCRIPT) {
        const jit::Subscript subscript(expression);
        const jit::Expr key = subscript.subscript_exprs()[0];
        path.push_back(key.kind() == jit::TK_CONST ? std::to_string(jit::Const(key).asIntegral())
                                                   : jit::StringLiteral(key).text());
        expression = subscript.value();
      } else if (expression.kind() == '.') {
        path.push_back(jit::Select(expression).selector().name());
        expression = jit::Select(expression).value();
      } else if (expression.kind() == jit::TK_APPLY && jit::Apply(expression).inputs().empty()) {
        expression = jit::Apply(expression).callee();
      } else {
        return std::nullopt;
      }
    }
    std::ranges::reverse(path);
    return jit::Var(expression).name().name() == "L" && !path.empty() ? std::optional(path) : std::nullopt;
  }

  jit::Graph& graph_;
  const Variables& variables_;
};

}  // namespace

jit::Value* emit_number_as(jit::Value* value, const c10::TypePtr& type) {
  if (value->type()->kind() == type->kind()) {
    return value;
  }
  jit::Graph& graph = *value->owningGraph();
  if (type->kind() == c10::TypeKind::BoolType) {
    return graph.insert(aten::Bool, {value});
  }
  return graph.insert(type->kind() == c10::TypeKind::IntType ? aten::Int : aten::Float, {value});
}

jit::Value* emit_arithmetic(const std::string& function, const std::vector<jit::Value*>& operands) {
  // clang-format off
  static const std::map<std::string, const char*> kUnary{
      {"neg", "aten::neg"}, {"not", "aten::__not__"}, {"abs", "prim::abs"}, {"sqrt", "aten::sqrt"},
      {"trunc", "aten::Int"}, {"int", "aten::Int"}, {"trunctoint", "aten::Int"}, {"float", "aten::Float"},
      {"tofloat", "aten::Float"}, {"floor", "aten::floor"}, {"floortoint", "aten::floor"}, {"ceil", "aten::ceil"},
      {"ceiltoint", "aten::ceil"}, {"round", "aten::round"}, {"roundtoint", "aten::round"}};
  static const std::map<std::string, const char*> kBinary{
      {"add", "aten::add"}, {"sum", "aten::add"}, {"sub", "aten::sub"}, {"mul", "aten::mul"}, {"truediv", "aten::div"},
      {"inttruediv", "aten::div"}, {"floattruediv", "aten::div"}, {"rational", "aten::div"},
      {"floordiv", "aten::floordiv"}, {"cleandiv", "aten::floordiv"}, {"mod", "aten::remainder"},
      {"pythonmod", "aten::remainder"}, {"pow", "aten::pow"}, {"powbynatural", "aten::pow"}, {"max", "prim::max"},
      {"min", "prim::min"}, {"eq", "aten::eq"}, {"ne", "aten::ne"}, {"lt", "aten::lt"}, {"le", "aten::le"},
      {"gt", "aten::gt"}, {"ge", "aten::ge"}, {"and", "aten::__and__"}, {"or", "aten::__or__"},
      {"xor", "aten::__xor__"}, {"lshift", "aten::__lshift__"}, {"rshift", "aten::__rshift__"}};
  // clang-format on
  const std::string name = bare_name(function);
  if (operands.empty() || !std::ranges::all_of(operands, is_number)) {
    fail("it calls {}, which Cleave cannot import", function);
  }
  jit::Graph& graph = *operands[0]->owningGraph();
  jit::Value* result = operands[0];
  if (operands.size() == 1 && (name == "pos" || name == "integer")) {
    return result;
  }
  if (operands.size() == 3 && name == "ite") {
    return emit_select(operands[0], operands[1], operands[2]);
  }
  if (operands.size() == 1 && kUnary.contains(name)) {
    const c10::Symbol op = c10::Symbol::fromQualString(kUnary.at(name));
    if (op == aten::Int || op == aten::Float) {
      return emit_number_as(result, op == aten::Int ? c10::TypePtr(c10::IntType::get()) : c10::FloatType::get());
    }
    result = graph.insert(op, {result});
    return op == aten::round ? emit_number_as(result, c10::IntType::get()) : result;
  }
  if (!kBinary.contains(name)) {
    fail("it calls {}, which Cleave cannot import", function);
  }
  const c10::Symbol op = c10::Symbol::fromQualString(kBinary.at(name));
  const auto is_int = [](const jit::Value* value) { return value->type()->kind() == c10::TypeKind::IntType; };
  for (jit::Value* operand : c10::ArrayRef(operands).slice(1)) {
    // TorchScript's power of two ints is a float, and Python's an int unless the exponent is negative.
    const bool stays_int = op == aten::pow && is_int(result) && is_int(operand) &&
                           jit::constant_as<std::int64_t>(operand).value_or(0) >= 0;
    result = graph.insert(op, {result, operand});
    if (stays_int) {
      result = emit_number_as(result, c10::IntType::get());
    }
  }
  return result;
}

jit::Value* emit_expression(jit::Graph& graph, const std::string& text, const Variables& variables) {
  try {
    TORCH_CHECK(text.size() <= kLongestExpression, "it is too long");
    jit::Parser parser(std::make_shared<jit::Source>(text));
    const jit::Expr expression = parser.parseExp();
    const int next = parser.lexer().cur().kind;
    TORCH_CHECK(next == jit::TK_EOF || next == jit::TK_NEWLINE, "it is no expression");
    return ExpressionEmitter(graph, variables).emit(expression, 0);
  } catch (const std::exception& error) {
    fail("its condition {} cannot be checked: {}\n  export the model with fewer dynamic dimensions",
         one_line(text.substr(0, 100)), root_cause(error.what()));
  }
}

}  // namespace cleave::exported
