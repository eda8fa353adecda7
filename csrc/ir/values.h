#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>

#include <array>
#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "support/ids.h"

namespace cleave {

/// The dtypes that users can name.
inline constexpr std::array kDtypes{
    at::kFloat,         at::kDouble,      at::kHalf,   at::kBFloat16, at::kLong,         at::kInt,
    at::kShort,         at::kChar,        at::kByte,   at::kBool,     at::kComplexFloat, at::kComplexDouble,
    at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kUInt16, at::kUInt32,   at::kUInt64};

/// Whether a value of this type may be, or hold, a tensor. Modules do not count.
bool holds_tensors(const c10::TypePtr& type);

/// Whether a value of this type may be, or hold, anything that can be written to. Modules do not count.
bool holds_mutables(const c10::TypePtr& type);

bool is_tensor(const c10::TypePtr& type);
/// Whether a type is Tensor or Optional[Tensor], as opposed to a container, whose contents may change.
bool is_one_tensor(const c10::TypePtr& type);
bool is_module(const c10::TypePtr& type);
/// Whether a type is a class written in C++, whose state and methods Cleave cannot inspect.
bool is_native_class(const c10::TypePtr& type);
/// Whether a type is a C++ class whose objects may change and cannot be copied, so that `DeepCopy` shares them.
bool is_uncopyable(const c10::TypePtr& type);

/// Whether an attribute is a weight: it holds a tensor, or an object of a class written in C++.
bool is_weight(const c10::IValue& value);

/// Whether a tensor is an ordinary strided one. Sparse, quantized and nested tensors are not.
bool is_plain(const at::Tensor& tensor);

/// Whether a plain tensor repeats its elements along some dimension, as after `expand`.
bool is_expanded(const at::Tensor& tensor);

/// The bytes of a dense copy of a tensor. Throws above 16 TiB, so that sums of sizes cannot overflow.
Bytes dense_bytes(const at::Tensor& tensor);

/// The elements of a list or a tuple.
c10::ArrayRef<c10::IValue> items_of(const c10::IValue& value);

/// Calls `visit` on each defined tensor in a value, through containers, objects and modules.
void for_each_tensor(const c10::IValue& value, const std::function<void(const at::Tensor&)>& visit);

/// Makes deep copies of values, with each tensor passed through `replace`. What was shared before is shared after.
class DeepCopy {
 public:
  using Replace = std::function<at::Tensor(const at::Tensor&)>;

  explicit DeepCopy(Replace replace) : replace_(std::move(replace)) {}
  c10::IValue operator()(const c10::IValue& value);

 private:
  c10::IValue copy_object(const c10::IValue& value);
  c10::IValue remember(const c10::IValue& source, c10::IValue copy);

  Replace replace_;
  std::unordered_map<const void*, c10::IValue> copies_;
  std::vector<c10::IValue> sources_;  ///< Kept alive, so that no later value gets the address of one.
};

/// Moves tensors storage by storage, so that views and tied weights still share theirs.
class StorageMover {
 public:
  /// Gets all of a storage as a flat tensor of bytes, and returns its replacement in the same form.
  using Move = std::function<at::Tensor(const at::Tensor& bytes)>;

  explicit StorageMover(Move move) : move_(std::move(move)) {}
  /// `tensor` must be plain. The result does not require a gradient.
  at::Tensor operator()(const at::Tensor& tensor);

 private:
  Move move_;
  std::unordered_map<const c10::StorageImpl*, at::Tensor> moved_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> sources_;  ///< Keep the keys' addresses from reuse.
};

/// A tensor with the shape, strides and storage size of a plain one, and no data.
at::Tensor to_meta(const at::Tensor& tensor);

/// "float32[1, 3, 224, 224]" for a tensor, and the like for containers and scalars.
std::string describe(const c10::IValue& value);

}  // namespace cleave
