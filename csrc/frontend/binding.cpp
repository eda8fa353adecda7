#include "frontend/binding.h"

#include <fmt/ranges.h>

#include <algorithm>
#include "ir/program.h"
#include "ir/values.h"
#include "support/fail.h"

namespace cleave {
namespace {

c10::IValue conform(const c10::IValue& value, const c10::TypePtr& type);

/// The value as that type, or nothing if it has no form of that type.
std::optional<c10::IValue> try_conform(const c10::IValue& value, const c10::TypePtr& type) {
  try {
    c10::IValue result = conform(value, type);
    return result.type()->isSubtypeOf(*type) ? std::optional(std::move(result)) : std::nullopt;
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

/// Converts `value` to `type` where only the representation differs: files from `torch.save` have untyped lists.
c10::IValue conform(const c10::IValue& value, const c10::TypePtr& type) {
  using c10::TypeKind;
  if (type->kind() == TypeKind::OptionalType && !value.isNone()) {
    return conform(value, type->containedType(0));
  }
  if (type->kind() == TypeKind::UnionType && !value.type()->isSubtypeOf(*type)) {
    for (const c10::TypePtr& member : type->containedTypes()) {
      if (const std::optional<c10::IValue> result = try_conform(value, member)) {
        return *result;
      }
    }
  }
  if (type->kind() == TypeKind::FloatType && value.isInt()) {
    return static_cast<double>(value.toInt());
  }
  if ((value.isList() || value.isGenericDict()) && value.type()->isSubtypeOf(*type)) {
    return value;  // Not copied, so the caller sees what a call writes to it.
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
  const auto is_pair = [](const c10::IValue& item) { return item.isTuple() && item.toTupleRef().size() == 2; };
  // Python cannot pass a dict that is empty or mixed as it is.
  if (type->kind() == TypeKind::DictType && std::ranges::all_of(items, is_pair)) {
    c10::impl::GenericDict dict(type->containedType(0), type->containedType(1));
    for (const c10::IValue& pair : items) {
      dict.insert(conformed(items_of(pair)[0], dict.keyType()), conformed(items_of(pair)[1], dict.valueType()));
    }
    return dict;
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

/// Whether an example is keyword arguments: one dict with string keys, for a method whose first argument is no dict.
bool is_keywords(const Inputs& example, const std::vector<c10::Argument>& arguments) {
  if (example.size() != 1 || !example[0].isGenericDict() || arguments.size() < 2) {
    return false;
  }
  const auto is_dict = [](const c10::TypePtr& type) {
    return type->kind() == c10::TypeKind::DictType || type->kind() == c10::TypeKind::AnyType;
  };
  const c10::TypePtr& first = arguments[1].type();
  const c10::impl::GenericDict dict = example[0].toGenericDict();
  const bool may_be_a_dict =
      is_dict(first) || (first->isUnionType() && std::ranges::any_of(first->containedTypes(), is_dict));
  return !may_be_a_dict &&
         std::all_of(dict.begin(), dict.end(), [](const auto& entry) { return entry.key().isString(); });
}

Inputs in_order(const c10::impl::GenericDict& keywords, const std::string& method,
                c10::ArrayRef<c10::Argument> arguments) {
  const std::vector<std::string> names = c10::fmap(arguments, [](const c10::Argument& each) { return each.name(); });
  for (const auto& entry : keywords) {
    if (std::ranges::count(names, entry.key().toStringRef()) == 0) {
      fail("{} has no argument '{}'\n  a dict holds keyword arguments, and it takes: {}", method,
           entry.key().toStringRef(), fmt::join(names, ", "));
    }
  }
  Inputs values;
  for (const c10::Argument& argument : arguments) {
    const std::optional<c10::IValue> value =
        keywords.contains(argument.name()) ? std::optional(keywords.at(argument.name())) : argument.default_value();
    if (!value) {
      fail("{} needs '{}'\n  a dict holds keyword arguments, and it takes: {}", method, argument.name(),
           fmt::join(names, ", "));
    }
    values.push_back(*value);
  }
  return values;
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
  const Inputs values = is_keywords(example, arguments)
                            ? in_order(example[0].toGenericDict(), method, c10::ArrayRef(arguments).slice(1))
                            : example;
  Inputs bound{module._ivalue()};
  try {
    for (const c10::IValue& value : values) {
      bound.push_back(bound.size() < arguments.size() ? conform(value, arguments[bound.size()].type()) : value);
    }
    schema.checkAndNormalizeInputs(bound);
  } catch (const c10::Error&) {
    const auto declared = c10::fmap(c10::ArrayRef(arguments).slice(1), [](const c10::Argument& argument) {
      return fmt::format("{}: {}", argument.name(), argument.type()->annotation_str());
    });
    fail("{} takes ({}), and the example is {}\n  give one input of the right type for each argument", method,
         fmt::join(declared, ", "), describe_arguments(values));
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
