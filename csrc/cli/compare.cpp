#include "cli/compare.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/class_type.h>

#include <algorithm>

#include "ir/values.h"
#include "support/fail.h"

namespace cleave::cli {
namespace {

/// The parts of a container, each with the suffix that selects it.
std::vector<std::pair<std::string, c10::IValue>> parts_of(const c10::IValue& value) {
  std::vector<std::pair<std::string, c10::IValue>> parts;
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      parts.emplace_back(fmt::format("[{}]", c10::str(entry.key())), entry.value());
    }
  } else if (value.isObject()) {
    for (const c10::ClassAttribute& field : value.toObjectRef().type()->getAttributes()) {
      if (!field.getName().starts_with("_cleave_")) {
        parts.emplace_back("." + field.getName(), value.toObjectRef().getAttr(field.getName()));
      }
    }
  } else if (value.isList() || value.isTuple()) {
    for (const c10::IValue& item : items_of(value)) {
      parts.emplace_back(fmt::format("[{}]", parts.size()), item);
    }
  }
  return parts;
}

[[noreturn]] void differ(const std::string& place, const std::string& how) {
  fail("the split differs from the original in {}: {}", place, how);
}

double compare_tensors(const at::Tensor& expected, const at::Tensor& actual, Tolerance tolerance,
                       const std::string& place) {
  if (describe(expected) != describe(actual)) {
    differ(place, fmt::format("{} became {}", describe(expected), describe(actual)));
  }
  const auto numbers = [](const at::Tensor& tensor) {
    return (tensor.is_quantized() ? tensor.dequantize() : tensor.to_dense()).cpu();
  };
  const at::Tensor a = numbers(expected);
  const at::Tensor b = numbers(actual);
  if (a.equal(b)) {
    return 0;
  }
  const bool inexact = a.is_floating_point() || a.is_complex();
  const at::ScalarType wide = a.is_complex() ? at::kComplexDouble : at::kDouble;
  const auto largest = a.to(wide).sub(b.to(wide)).abs().nan_to_num().max().item<double>();
  if (!inexact || !b.allclose(a, tolerance.relative, tolerance.absolute, /*equal_nan=*/true)) {
    differ(place, fmt::format("by up to {:.3g}\n  check that it was made from this model; if its devices only round "
                              "differently, raise --rtol and --atol",
                              largest));
  }
  return largest;
}

}  // namespace

double compare(const c10::IValue& expected, const c10::IValue& actual, Tolerance tolerance, const std::string& place) {
  if (expected.tagKind() != actual.tagKind()) {
    differ(place, fmt::format("{} became {}", describe(expected), describe(actual)));
  }
  if (expected.isTensor()) {
    const bool unset = !expected.toTensor().defined() && !actual.toTensor().defined();
    return unset ? 0 : compare_tensors(expected.toTensor(), actual.toTensor(), tolerance, place);
  }
  if (expected.isDouble()) {
    return compare_tensors(at::scalar_to_tensor(expected.toDouble()), at::scalar_to_tensor(actual.toDouble()),
                           tolerance, place);
  }
  if ((expected.isScalar() || expected.isString()) && expected != actual) {
    differ(place, fmt::format("{} became {}", c10::str(expected), c10::str(actual)));
  }
  const auto wanted = parts_of(expected);
  const auto found = parts_of(actual);
  if (!std::ranges::equal(wanted, found, [](const auto& a, const auto& b) { return a.first == b.first; })) {
    differ(place, "it has other parts");
  }
  double largest = 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    largest = std::max(largest, compare(wanted[i].second, found[i].second, tolerance, place + wanted[i].first));
  }
  return largest;
}

}  // namespace cleave::cli
