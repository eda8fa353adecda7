#include "ir/values.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Generator.h>
#include <ATen/core/class_type.h>
#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_set>

#include "support/fail.h"

namespace cleave {
namespace {

/// Whether a C++ class holds packed weights. Those never change, so copies of a module can share them.
bool is_packed(const c10::TypePtr& type) {
  return type->annotation_str().find("Packed") != std::string::npos;
}

using c10::TypeKind;

at::Tensor view_of(const at::Tensor& bytes, caffe2::TypeMeta dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                   std::int64_t offset) {
  const c10::DispatchKeySet backend(bytes.options().computeDispatchKey());
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(bytes.storage()), backend, dtype);
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return result;
}

at::Tensor view_like(const at::Tensor& bytes, const at::Tensor& like) {
  at::Tensor result = view_of(bytes, like.dtype(), like.sizes(), like.strides(), like.storage_offset());
  result._set_conj(like.is_conj());
  result._set_neg(like.is_neg());
  return result;
}

c10::TupleTypePtr named_type(const c10::ivalue::Tuple& tuple) {
  try {
    const c10::TupleTypePtr type = tuple.type();
    return type->name() ? type : nullptr;
  } catch (const c10::Error&) {  // Only an unnamed tuple infers its type, which fails for an undefined tensor.
    return nullptr;
  }
}

void visit_tensors(const c10::IValue& value, const std::function<void(const at::Tensor&)>& visit,
                   std::unordered_set<const void*>& seen) {
  const auto visit_all = [&](const auto& items) {
    for (const c10::IValue& item : items) {
      visit_tensors(item, visit, seen);
    }
  };
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      visit(value.toTensor());
    }
  } else if (value.isTuple() || value.isList()) {
    visit_all(items_of(value));
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      visit_tensors(entry.value(), visit, seen);
    }
  } else if (value.isObject() && seen.insert(value.internalToPointer()).second) {
    visit_all(value.toObjectRef().slots());
  } else if (value.isFuture() && value.toFuture()->hasValue()) {
    visit_tensors(value.toFuture()->value(), visit, seen);
  }
}

}  // namespace

bool is_tensor(const c10::TypePtr& type) {
  return type->kind() == TypeKind::TensorType;
}

bool is_one_tensor(const c10::TypePtr& type) {
  return is_tensor(type->kind() == TypeKind::OptionalType ? type->containedType(0) : type);
}

bool is_module(const c10::TypePtr& type) {
  return type->is_module();
}

bool is_native_class(const c10::TypePtr& type) {
  const auto* object = type->castRaw<c10::ClassType>();
  return object != nullptr && object->annotation_str().starts_with("__torch__.torch.classes.");
}

bool holds_tensors(const c10::TypePtr& type) {
  if (is_module(type)) {
    return false;
  }
  return is_tensor(type) || type->kind() == TypeKind::AnyType || type->kind() == TypeKind::InterfaceType ||
         std::ranges::any_of(type->containedTypes(), holds_tensors);
}

bool holds_mutables(const c10::TypePtr& type) {
  switch (type->kind()) {
    case TypeKind::ListType:
    case TypeKind::DictType:
    case TypeKind::ClassType:
    case TypeKind::InterfaceType:
    case TypeKind::TensorType:
    case TypeKind::AnyType:
      return !is_module(type);
    default:
      return std::ranges::any_of(type->containedTypes(), holds_mutables);
  }
}

bool is_uncopyable(const c10::TypePtr& type) {
  return is_native_class(type) && !is_packed(type) && !type->expectRef<c10::ClassType>().hasMethod("__getstate__");
}

bool is_weight(const c10::IValue& value) {
  const auto is_native = [](const auto& self, const c10::TypePtr& type) -> bool {
    return is_native_class(type) ||
           std::ranges::any_of(type->containedTypes(), [&](const c10::TypePtr& each) { return self(self, each); });
  };
  bool found = false;
  for_each_tensor(value, [&](const at::Tensor& /*tensor*/) { found = true; });
  return found || (!value.isTensor() && !value.isTuple() && is_native(is_native, value.type()));
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == c10::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
         tensor.has_storage();
}

bool is_expanded(const at::Tensor& tensor) {
  return is_plain(tensor) && at::has_internal_overlap(tensor) == at::MemOverlap::Yes;
}

Bytes dense_bytes(const at::Tensor& tensor) {
  constexpr Bytes kLargest = Bytes{1} << 44;  // Sums over half a million such tensors still fit.
  const auto element = static_cast<Bytes>(tensor.element_size());
  if (tensor.numel() > kLargest / element) {
    fail("{} takes more than the limit of 16 TiB\n  check the sizes of the example", describe(tensor));
  }
  return tensor.numel() * element;
}

c10::ArrayRef<c10::IValue> items_of(const c10::IValue& value) {
  return value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
}

void for_each_tensor(const c10::IValue& value, const std::function<void(const at::Tensor&)>& visit) {
  std::unordered_set<const void*> seen;
  visit_tensors(value, visit, seen);
}

c10::IValue DeepCopy::operator()(const c10::IValue& value) {
  const bool tensor = value.isTensor() && value.toTensor().defined();
  if (!tensor && !value.isTuple() && !value.isList() && !value.isGenericDict() && !value.isObject() &&
      !value.isGenerator()) {
    return value;
  }
  const void* const identity = value.internalToPointer();
  if (const auto found = copies_.find(identity); found != copies_.end()) {
    return found->second;
  }
  if (tensor) {
    return remember(value, replace_(value.toTensor()));
  }
  if (value.isGenerator()) {
    return remember(value, value.toGenerator().clone());
  }
  if (value.isObject()) {
    return copy_object(value);
  }
  if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) {
      list.push_back((*this)(item));
    }
    return remember(value, list);
  }
  if (value.isGenericDict()) {
    const c10::impl::GenericDict source = value.toGenericDict();
    c10::impl::GenericDict dict(source.keyType(), source.valueType());
    for (const auto& entry : source) {
      dict.insert((*this)(entry.key()), (*this)(entry.value()));
    }
    return remember(value, dict);
  }
  std::vector<c10::IValue> items;
  for (const c10::IValue& item : value.toTupleRef().elements()) {
    items.push_back((*this)(item));
  }
  const c10::TupleTypePtr type = named_type(value.toTupleRef());
  return remember(value, type ? c10::ivalue::Tuple::createNamed(std::move(items), type)
                              : c10::ivalue::Tuple::create(std::move(items)));
}

c10::IValue DeepCopy::remember(const c10::IValue& source, c10::IValue copy) {
  sources_.push_back(source);
  return copies_[source.internalToPointer()] = std::move(copy);
}

c10::IValue DeepCopy::copy_object(const c10::IValue& value) {
  const c10::ivalue::Object& source = value.toObjectRef();
  const c10::ClassTypePtr type = source.type();
  if (is_native_class(type)) {
    return remember(value, is_packed(type) || is_uncopyable(type) ? value : value.deepcopy());
  }
  const auto object = c10::ivalue::Object::create(
      c10::StrongTypePtr(std::const_pointer_cast<torch::jit::CompilationUnit>(type->compilation_unit()), type),
      source.slots().size());
  remember(value, object);
  for (std::size_t slot = 0; slot < source.slots().size(); ++slot) {
    object->setSlot(slot, (*this)(source.getSlot(slot)));
  }
  return object;
}

at::Tensor StorageMover::operator()(const at::Tensor& tensor) {
  at::Tensor& moved = moved_[tensor.storage().unsafeGetStorageImpl()];
  if (!moved.defined()) {
    sources_.push_back(tensor.storage().getWeakStorageImpl());
    const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
    moved = move_(view_of(tensor, caffe2::TypeMeta::Make<std::uint8_t>(), {bytes}, {1}, 0));
  }
  return view_like(moved, tensor);
}

at::Tensor to_meta(const at::Tensor& tensor) {
  const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
  return view_like(at::empty({bytes}, at::TensorOptions(at::kByte).device(at::kMeta)), tensor);
}

std::string describe(const c10::IValue& value) {
  if (value.isTensor() && is_plain(value.toTensor())) {
    return fmt::format("{}[{}]", c10::getDtypeNames(value.toTensor().scalar_type()).first,
                       fmt::join(value.toTensor().sizes(), ", "));
  }
  if (value.isTuple() || value.isList()) {
    constexpr std::size_t kShown = 4;
    const c10::ArrayRef<c10::IValue> items = items_of(value);
    std::vector<std::string> parts;
    for (std::size_t i = 0; i < std::min(items.size(), kShown + 1); ++i) {
      parts.push_back(i < kShown ? describe(items[i]) : "...");
    }
    const std::string joined = fmt::format("{}", fmt::join(parts, ", "));
    return value.isList() ? "[" + joined + "]" : "(" + joined + ")";
  }
  return value.isScalar() || value.isNone() ? c10::str(value) : value.type()->annotation_str();
}

}  // namespace cleave
