#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ir/program.h"

/// Emits the arithmetic that an exported program does on sizes and other numbers.
namespace cleave::exported {

/// Converts a number, or a tensor with one element, to an int, a float or a bool.
jit::Value* emit_number_as(jit::Value* value, const c10::TypePtr& type);

/// Calls a function of Python or of sympy on numbers: "_operator.floordiv", "torch.sym_max", "math.floor", "Mul".
jit::Value* emit_arithmetic(const std::string& function, const std::vector<jit::Value*>& operands);

/// Gives the value of a variable. Symbol('s0') is {"s0"}, and L['batch']['ids'].size()[1] is {"batch", "ids", "size",
/// "1"}.
using Variables = std::function<jit::Value*(const std::vector<std::string>& path)>;

/// Emits an expression in Python's syntax: a guard, or a symbolic size such as "Mul(Integer(2), Symbol('s0'))".
jit::Value* emit_expression(jit::Graph& graph, const std::string& text, const Variables& variables);

}  // namespace cleave::exported
