#include "kernels/typing.h"

#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>

namespace cleave {
namespace {

using Op = Expression::Op;

bool is_real(c10::ScalarType dtype) {
  return dtype == c10::kFloat || dtype == c10::kDouble || dtype == c10::kBFloat16 || dtype == c10::kHalf;
}

c10::ScalarType promoted(std::span<const std::size_t> operands, const std::vector<TermType>& types) {
  at::native::ResultTypeState state;
  for (const std::size_t operand : operands) {
    const auto [dtype, rank, computed_in] = types[operand];
    c10::ScalarType* result = &state.zeroResult;
    if (rank == Rank::kDimensions) {
      result = &state.dimResult;
    } else if (rank == Rank::kNumber) {
      result = &state.wrappedResult;
    }
    const c10::ScalarType own =
        rank == Rank::kNumber && is_real(dtype) ? c10::get_default_dtype_as_scalartype() : dtype;
    *result = *result == c10::ScalarType::Undefined ? own : c10::promoteTypes(*result, own);
  }
  return at::native::result_type(state);
}

std::optional<TermType> infer_operation(const Expression::Term& term, const std::vector<TermType>& types) {
  const Rank rank = types[std::ranges::max(term.operands, {}, [&](std::size_t each) { return types[each].rank; })].rank;
  const c10::ScalarType first = types[term.operands[0]].dtype;
  if (term.op == Op::kCast || term.op == Op::kCastLike) {
    const c10::ScalarType dtype = term.op == Op::kCast ? term.dtype : types[term.operands[1]].dtype;
    return is_real(first) || first == c10::kBool ? std::optional(TermType{dtype, rank, first}) : std::nullopt;
  }
  const auto is_bool = [&](std::size_t each) { return types[each].dtype == c10::kBool; };
  const std::size_t first_promoted = term.op == Op::kWhere ? 1 : 0;
  const c10::ScalarType common = promoted(
      std::span(term.operands).subspan(first_promoted, term.op == Op::kAddScaled ? 2 : std::dynamic_extent), types);
  // For 16 bits, ATen's own paths round an `alpha`'s product differently.
  if ((term.op == Op::kAddScaled && c10::elementSize(common) == 2) || (term.is_power && common == c10::kHalf)) {
    return std::nullopt;
  }
  const bool takes_no_bools = term.op == Op::kSub || term.op == Op::kAddScaled || term.op == Op::kPow ||
                              term.op == Op::kAtLeast || term.op == Op::kAtMost || term.op == Op::kClamp;
  if (!is_real(common) || term.op == Op::kNorm || (term.op == Op::kWhere && first != c10::kBool) ||
      (takes_no_bools && std::ranges::any_of(term.operands, is_bool))) {
    return std::nullopt;
  }
  return TermType{term.op >= Op::kEq && term.op <= Op::kGe ? c10::kBool : common, rank, common};
}

}  // namespace

std::optional<std::vector<TermType>> infer_types(const Expression& expression, std::span<const TensorType> tensors) {
  std::vector<TermType> types;
  for (const Expression::Term& term : expression.terms) {
    std::optional<TermType> type;
    if (term.op == Op::kNumber) {
      type = {term.dtype, Rank::kNumber};
    } else if (term.op != Op::kTensor) {
      type = infer_operation(term, types);
    } else if (const auto [dtype, rank] = tensors[term.input];
               is_real(dtype) || dtype == c10::kBool ||
               (rank != Rank::kDimensions && (dtype == c10::kLong || dtype == c10::kInt))) {
      type = {dtype, rank};
    }
    if (!type || (term.overwrites && types[*term.overwrites].dtype != type->dtype)) {
      return std::nullopt;
    }
    types.push_back(*type);
  }
  return types;
}

}  // namespace cleave
