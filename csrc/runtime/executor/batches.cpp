#include "runtime/executor/batches.h"

#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>

#include <algorithm>

#include "ir/values.h"
#include "support/fail.h"

namespace cleave {
namespace {

using c10::IValue;

/// The items of a tuple or a list, or the values of a dict.
std::vector<IValue> contents_of(const IValue& value) {
  std::vector<IValue> items;
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      items.push_back(entry.value());
    }
  }
  return value.isTuple() || value.isList() ? items_of(value).vec() : items;
}

IValue with_contents(const IValue& like, std::vector<IValue> items) {
  if (like.isTuple()) {
    return c10::ivalue::Tuple::createNamed(std::move(items), like.toTupleRef().type());
  }
  if (like.isList()) {
    c10::impl::GenericList list(like.toList().elementType());
    for (const IValue& item : items) {
      list.push_back(item);
    }
    return list;
  }
  const c10::impl::GenericDict dict = like.toGenericDict().copy();
  std::size_t next = 0;
  for (const auto& entry : dict) {
    entry.setValue(items[next++]);
  }
  return dict;
}

[[noreturn]] void refuse(const IValue& part, std::int64_t rows) {
  fail(
      "the results of micro-batches cannot be joined: {} rows gave {}\n  leave micro_batches at 1, unless every "
      "result has one row for each of the batch's",
      rows, describe(part));
}

}  // namespace

Inputs map_tensors(const Inputs& inputs, const DeepCopy::Replace& replace) {
  return c10::fmap(inputs, [&](const IValue& input) { return DeepCopy(replace)(input); });
}

std::int64_t rows_of(const Inputs& inputs) {
  std::optional<std::int64_t> first;
  for_each_tensor(c10::ivalue::Tuple::create(inputs), [&](const at::Tensor& tensor) {
    if (!first && tensor.dim() != 0) {
      first = tensor.size(0);
    }
  });
  return first.value_or(0);
}

BatchMask as_long_as_the_batch(const Inputs& inputs) {
  const std::int64_t rows = rows_of(inputs);
  BatchMask mask;
  map_tensors(inputs, [&](const at::Tensor& tensor) {
    mask.push_back(tensor.dim() > 0 && tensor.size(0) == rows);
    return tensor;
  });
  return mask;
}

Inputs with_batch_replaced(const Inputs& inputs, const BatchMask& mask,
                           const std::function<at::Tensor(const at::Tensor&)>& replace) {
  std::size_t next = 0;
  return map_tensors(inputs, [&](const at::Tensor& tensor) { return mask[next++] ? replace(tensor) : tensor; });
}

Batches cut_batch(const Inputs& inputs, const BatchMask& mask, std::int64_t count) {
  const std::int64_t rows = rows_of(inputs);
  const std::int64_t parts = std::clamp<std::int64_t>(rows, 1, count);
  Batches batches;
  for (std::int64_t part = 0; part < parts; ++part) {
    const std::int64_t start = rows * part / parts;
    const std::int64_t length = batches.rows.emplace_back((rows * (part + 1) / parts) - start);
    batches.inputs.push_back(
        with_batch_replaced(inputs, mask, [&](const at::Tensor& tensor) { return tensor.narrow(0, start, length); }));
  }
  return batches;
}

IValue join_batches(const std::vector<IValue>& results, const std::vector<std::int64_t>& rows) {
  const IValue& first = results.front();
  if (results.size() == 1 || (first.isTensor() && !first.toTensor().defined())) {
    return first;
  }
  const std::vector<std::vector<IValue>> items = c10::fmap(results, contents_of);
  const bool is_container = first.isTuple() || first.isList() || first.isGenericDict();
  for (std::size_t part = 0; part < results.size(); ++part) {
    const IValue& own = results[part];
    const bool fits = own.isTensor() ? own.toTensor().dim() > 0 && own.toTensor().size(0) == rows[part]
                      : is_container ? items[part].size() == items[0].size()
                                     : own == first;
    if (own.tagKind() != first.tagKind() || !fits) {
      refuse(own, rows[part]);
    }
  }
  if (first.isTensor()) {
    return at::cat(c10::fmap(results, [](const IValue& each) { return each.toTensor(); }));
  }
  std::vector<IValue> joined;
  joined.reserve(items[0].size());
  for (std::size_t i = 0; i < items[0].size(); ++i) {
    joined.push_back(join_batches(c10::fmap(items, [&](const std::vector<IValue>& part) { return part[i]; }), rows));
  }
  return is_container ? with_contents(first, std::move(joined)) : first;
}

Inputs join_requests(const std::vector<const Inputs*>& requests, const BatchMask& mask) {
  std::vector<std::vector<at::Tensor>> parts(mask.size());
  for (const Inputs* request : requests) {
    std::size_t next = 0;
    with_batch_replaced(*request, mask, [&](const at::Tensor& tensor) { return parts[next++].emplace_back(tensor); });
  }
  std::size_t next = 0;
  return with_batch_replaced(*requests.front(), mask,
                             [&](const at::Tensor& /*own*/) { return at::cat(parts[next++]); });
}

IValue copy_rows(const IValue& result, std::int64_t first, std::int64_t count, std::int64_t all) {
  return DeepCopy([&](const at::Tensor& tensor) {
    if (tensor.dim() == 0 || tensor.size(0) != all) {
      refuse(tensor, all);
    }
    return tensor.narrow(0, first, count).clone();
  })(result);
}

}  // namespace cleave
