#include "analysis/binding.h"

#include <fmt/ranges.h>

#include "analysis/program.h"
#include "analysis/values.h"
#include "core/fail.h"

namespace cleave {
namespace {

/// `value` as the given type, where the difference is only in spelling: files from `torch.save` have untyped lists.
c10::IValue conform(const c10::IValue& value, const c10::TypePtr& type) {
  using c10::TypeKind;
  if (type->kind() == TypeKind::OptionalType && !value.isNone()) {
    return conform(value, type->containedType(0));
  }
  if (type->kind() == TypeKind::FloatType && value.isInt()) {
    return static_cast<double>(value.toInt());
  }
  if ((value.isList() || value.isGenericDict()) && value.type()->isSubtypeOf(*type)) {
    return value;  // The caller will see what a call does to it.
  }
  const auto conformed = [](const c10::IValue& item, const c10::TypePtr& wanted) {
    c10::IValue result = conform(item, wanted);
    TORCH_CHECK(result.type()->isSubtypeOf(*wanted), "expected ", wanted->annotation_str(), " and found ",
                describe(item));
    return result;
  };
  if (value.isGenericDict() && type->kind() == TypeKind::DictType) {
    c10::impl::GenericDict dict(type->containedType(0), type->containedType(1));
    for (const auto& entry : value.toGenericDict()) {
      dict.insert(conformed(entry.key(), dict.keyType()), conformed(entry.value(), dict.valueType()));
    }
    return dict;
  }
  if (!value.isList() && !value.isTuple()) {
    return value;
  }
  const c10::ArrayRef<c10::IValue> items = items_of(value);
  if (type->kind() == TypeKind::DictType && items.empty()) {  // Python cannot pass an empty dict as it is.
    return c10::impl::GenericDict(type->containedType(0), type->containedType(1));
  }
  if (type->kind() == TypeKind::ListType) {
    c10::impl::GenericList list(type->containedType(0));
    for (const c10::IValue& item : items) {
      list.push_back(conformed(item, list.elementType()));
    }
    return list;
  }
  if (type->kind() == TypeKind::TupleType && items.size() == type->containedTypeSize()) {
    std::vector<c10::IValue> fields;
    for (const c10::IValue& item : items) {
      fields.push_back(conformed(item, type->containedType(fields.size())));
    }
    const auto tuple = type->expect<c10::TupleType>();
    return tuple->name() ? c10::ivalue::Tuple::createNamed(std::move(fields), tuple)
                         : c10::ivalue::Tuple::create(std::move(fields));
  }
  return value;
}

}  // namespace

std::string describe_arguments(c10::ArrayRef<c10::IValue> arguments) {
  std::vector<std::string> parts;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isModule()) {
      parts.push_back(describe(argument));
    }
  }
  return fmt::format("({})", fmt::join(parts, ", "));
}

Inputs bind_example(const jit::Module& module, const std::string& method, const Inputs& example) {
  const c10::FunctionSchema& schema = find_method(module, method).function().getSchema();
  const std::vector<c10::Argument>& arguments = schema.arguments();
  Inputs bound{module._ivalue()};
  try {
    for (const c10::IValue& value : example) {
      bound.push_back(bound.size() < arguments.size() ? conform(value, arguments[bound.size()].type()) : value);
    }
    schema.checkAndNormalizeInputs(bound);
  } catch (const c10::Error&) {
    const auto declared = c10::fmap(c10::ArrayRef(arguments).slice(1), [](const c10::Argument& argument) {
      return fmt::format("{}: {}", argument.name(), argument.type()->annotation_str());
    });
    fail("{} takes ({}), and the example is {}\n  give one input of the right type for each argument", method,
         fmt::join(declared, ", "), describe_arguments(example));
  }
  return bound;
}

c10::Device caller_device(const std::vector<Inputs>& examples) {
  std::optional<c10::Device> first;
  for (const Inputs& example : examples) {
    for (const c10::IValue& input : example) {
      if (!input.isModule()) {
        for_each_tensor(input, [&](const at::Tensor& tensor) { first = first.value_or(tensor.device()); });
      }
    }
  }
  return first && !first->is_meta() ? *first : c10::Device(c10::kCPU);
}

}  // namespace cleave
