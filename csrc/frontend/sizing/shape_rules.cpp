#include "frontend/sizing/shape_rules.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/index.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <unordered_map>

#include "ir/values.h"

namespace cleave {
namespace {

using torch::jit::Stack;
using Op = c10::OperatorHandle;

at::Tensor blank(c10::IntArrayRef sizes, at::ScalarType dtype, at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return at::empty(sizes, at::TensorOptions(dtype).device(at::kMeta), format);
}

/// Runs the kernel on host tensors that `stand_in` makes, and returns the results without their data.
Stack run_for_real(const Op& op, const Stack& arguments, const DeepCopy::Replace& stand_in) {
  DeepCopy to_host(stand_in);
  Stack stack = c10::fmap(arguments, [&](const c10::IValue& argument) {
    return argument.isDevice() ? c10::IValue(c10::Device(c10::kCPU)) : to_host(argument);
  });
  op.callBoxed(stack);
  DeepCopy drop_data(to_meta);
  return c10::fmap(stack, [&](const c10::IValue& result) { return drop_data(result); });
}

Stack run_on_blanks(const Op& op, const Stack& arguments) {
  const auto filled_with = [](int number) {
    return [number](const at::Tensor& tensor) {
      return tensor.is_meta() ? at::empty_strided(tensor.sizes(), tensor.strides(), tensor.dtype()).fill_(number)
                              : tensor;
    };
  };
  try {
    return run_for_real(op, arguments, filled_with(0));  // Zero is a valid index.
  } catch (const c10::Error&) {
    return run_for_real(op, arguments, filled_with(1));  // One is a valid divisor.
  }
}

/// The shape and the strides of an elementwise result.
at::Tensor broadcast(c10::ArrayRef<c10::IValue> arguments, at::ScalarType dtype) {
  std::vector<std::int64_t> sizes;
  std::vector<at::Tensor> inputs;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      sizes = at::infer_size(sizes, tensor.sizes());
      inputs.push_back(tensor);
    });
  }
  const auto model = std::ranges::find_if(inputs, [&](const at::Tensor& input) { return input.sizes() == sizes; });
  return model == inputs.end() ? blank(sizes, dtype)
                               : at::empty_like(*model, at::TensorOptions(dtype).device(at::kMeta));
}

void elementwise(const Op& op, Stack& stack) {
  // One element of each input is enough to learn the result's dtype.
  const Stack samples = run_for_real(op, stack, [](const at::Tensor& tensor) {
    return tensor.is_meta() ? at::ones(std::vector<std::int64_t>(tensor.dim(), 1), tensor.dtype()) : tensor;
  });
  stack = c10::fmap(samples, [&](const c10::IValue& sample) {
    return c10::IValue(broadcast(stack, sample.toTensor().scalar_type()));
  });
}

/// The rule for an `out=` kernel, which writes its results to its last arguments and resizes them if necessary.
void with_out_arguments(const Op& op, Stack& stack) {
  const std::size_t first = stack.size() - op.schema().returns().size();
  const bool pointwise = op.hasTag(at::Tag::pointwise);
  const Stack results = pointwise ? Stack() : run_on_blanks(op, stack);
  for (std::size_t i = first; i < stack.size(); ++i) {
    const at::Tensor& out = stack[i].toTensor();
    const at::Tensor result =
        pointwise ? broadcast(c10::ArrayRef(stack).slice(0, first), out.scalar_type()) : results[i - first].toTensor();
    if (out.sizes() != result.sizes()) {
      out.resize_(result.sizes()).as_strided_(result.sizes(), result.strides());
    }
  }
  stack.erase(stack.begin(), stack.begin() + static_cast<std::ptrdiff_t>(first));
}

void convolution(const Op& /*op*/, Stack& stack) {
  const at::Tensor input = stack[0].toTensor();
  const at::Tensor weight = stack[1].toTensor();
  const bool transposed = stack[6].toBool();
  const std::int64_t groups = stack[8].toInt();
  TORCH_CHECK(input.dim() == weight.dim() && input.dim() > 2 && input.dtype() == weight.dtype() &&
              input.size(1) == (transposed ? weight.size(0) : weight.size(1) * groups));
  std::vector<std::int64_t> sizes{input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  for (std::int64_t axis = 2; axis < input.dim(); ++axis) {
    const auto setting = [&](std::size_t argument) {
      const std::vector<std::int64_t> values = stack[argument].toIntVector();
      return values.at(values.size() == 1 ? 0 : axis - 2);
    };
    const std::int64_t stride = setting(3);
    const std::int64_t reach = (setting(5) * (weight.size(axis) - 1)) + 1 - (2 * setting(4));
    TORCH_CHECK(stride > 0 && (transposed || input.size(axis) >= reach));
    sizes.push_back(transposed ? ((input.size(axis) - 1) * stride) + reach + setting(7)
                               : ((input.size(axis) - reach) / stride) + 1);
  }
  const at::MemoryFormat format = input.suggest_memory_format() == at::MemoryFormat::Contiguous
                                      ? weight.suggest_memory_format()
                                      : input.suggest_memory_format();
  stack = {blank(sizes, input.scalar_type(), format)};
}

/// A norm's three results: its output, the mean, and the inverse standard deviation.
Stack norm_results(const at::Tensor& input, at::MemoryFormat format, c10::IntArrayRef statistics) {
  TORCH_CHECK(input.is_floating_point());
  const at::ScalarType dtype = c10::promoteTypes(input.scalar_type(), at::kFloat);
  return {blank(input.sizes(), input.scalar_type(), format), blank(statistics, dtype), blank(statistics, dtype)};
}

void batch_norm(const Op& /*op*/, Stack& stack) {
  const at::Tensor input = stack[0].toTensor();
  stack = norm_results(input, input.suggest_memory_format(), {input.size(1)});
}

void group_norm(const Op& /*op*/, Stack& stack) {
  const at::Tensor input = stack[0].toTensor();
  stack = norm_results(input, input.suggest_memory_format(), {stack[3].toInt(), stack[6].toInt()});
}

void layer_norm(const Op& /*op*/, Stack& stack) {
  const at::Tensor input = stack[0].toTensor();
  const std::vector<std::int64_t> normalised = stack[1].toIntVector();
  std::vector<std::int64_t> statistics = input.sizes().vec();
  TORCH_CHECK(normalised.size() <= statistics.size() &&
              std::equal(normalised.rbegin(), normalised.rend(), statistics.rbegin()));
  std::fill_n(statistics.rbegin(), normalised.size(), 1);
  stack = norm_results(input, at::MemoryFormat::Contiguous, statistics);
}

void index_select(const Op& /*op*/, Stack& stack) {
  const at::Tensor input = stack[0].toTensor();
  const at::Tensor indices = stack[2].toTensor();
  TORCH_CHECK(indices.dim() <= 1 && (indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt));
  std::vector<std::int64_t> sizes = input.sizes().vec();
  if (!sizes.empty()) {
    sizes[c10::maybe_wrap_dim(stack[1].toInt(), input.dim())] = indices.numel();
  }
  stack = {blank(sizes, input.scalar_type())};
}

/// Blank indices are all zero, so a table of one row stands in for the real one, which may be huge.
void embedding_bag(const Op& op, Stack& stack) {
  const at::Tensor table = stack[0].toTensor();
  stack[0] = blank({1, table.size(1)}, table.scalar_type());
  stack.back() = -1;  // padding_idx
  stack = run_on_blanks(op, stack);
}

/// Adds a check: the meta kernels accept operands of two dtypes, which no real kernel does.
void matrix_product(const Op& op, Stack& stack) {
  TORCH_CHECK(stack[0].toTensor().dtype() == stack[1].toTensor().dtype());
  op.callBoxed(stack);
}

void attention(const Op& /*op*/, Stack& stack) {
  const at::Tensor query = stack[0].toTensor();
  const at::Tensor key = stack[1].toTensor();
  const at::Tensor value = stack[2].toTensor();
  TORCH_CHECK(query.dtype() == key.dtype() && query.size(-1) == key.size(-1) && key.size(-2) == value.size(-2));
  std::vector<std::int64_t> sizes = query.sizes().vec();
  if (!stack.back().toBool()) {  // Without grouped queries, the batch dimensions broadcast.
    const auto batch = [](const at::Tensor& tensor) { return tensor.sizes().slice(0, tensor.dim() - 2); };
    sizes = at::infer_size(at::infer_size(batch(query), batch(key)), batch(value));
    sizes.insert(sizes.end(), {query.size(-2), 0});
  }
  sizes.back() = value.size(-1);
  // The fused kernels lay their result out like the query.
  const bool fused = query.dim() == 4 && query.sizes() == sizes && query.stride(-1) == 1 && stack[4].toDouble() == 0;
  stack = {fused ? at::empty_like(query) : blank(sizes, query.scalar_type())};
}

void multi_head_attention(const Op& /*op*/, Stack& stack) {
  const at::Tensor query = stack[0].toTensor();
  TORCH_CHECK(query.dim() == 3 && query.size(2) == stack[3].toInt());
  std::vector<std::int64_t> scores{query.size(0), query.size(1), query.size(1)};
  if (!stack[11].toBool()) {  // average_attn_weights
    scores.insert(scores.begin() + 1, stack[4].toInt());
  }
  const bool needs_weights = stack[10].toBool();
  stack = {blank(query.sizes(), query.scalar_type()),
           needs_weights ? blank(scores, query.scalar_type()) : at::Tensor()};
}

/// `select_first` has replaced any mask.
void index(const Op& /*op*/, Stack& stack) {
  c10::List<std::optional<at::Tensor>> indices;
  for (const c10::IValue& item : stack[1].toListRef()) {
    indices.push_back(item.toOptional<at::Tensor>());
  }
  stack = {at::index(stack[0].toTensor(), indices)};
}

/// The kernels make a tensor like the input, and shrink it. A trial cannot see that, as it would break the geometry.
void fold(const Op& /*op*/, Stack& stack) {
  const at::Tensor input = stack[0].toTensor();
  const std::int64_t window = c10::multiply_integers(stack[2].toIntVector());
  TORCH_CHECK((input.dim() == 2 || input.dim() == 3) && window > 0 && input.size(-2) % window == 0);
  std::vector<std::int64_t> sizes = stack[1].toIntVector();
  sizes.insert(sizes.begin(), input.size(-2) / window);
  sizes.insert(sizes.begin(), input.sizes().begin(), input.sizes().end() - 2);
  stack = {blank(input.sizes(), input.scalar_type()).resize_(sizes)};
}

using Rule = void (*)(const Op&, Stack&);

Rule find_rule(const Op& op) {
  static const std::unordered_map<std::string, Rule> kRules{
      {"aten::convolution", convolution},
      {"aten::_convolution", convolution},
      {"aten::_convolution.deprecated", convolution},
      {"aten::native_batch_norm", batch_norm},
      {"aten::native_group_norm", group_norm},
      {"aten::native_layer_norm", layer_norm},
      {"aten::index_select", index_select},
      {"aten::_embedding_bag", embedding_bag},
      {"aten::_embedding_bag_forward_only", embedding_bag},
      {"aten::mm", matrix_product},
      {"aten::bmm", matrix_product},
      {"aten::scaled_dot_product_attention", attention},
      {"aten::_native_multi_head_attention", multi_head_attention},
      {"aten::floor_divide", elementwise},
      {"aten::index.Tensor", index},
      {"aten::col2im", fold},
  };
  const auto found = kRules.find(c10::toString(op.operator_name()));
  return found == kRules.end() ? nullptr : found->second;
}

bool run_meta_kernel(const Op& op, Stack& stack) {
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::Meta) && op.operator_name().name != "aten::copy_") {
    return false;
  }
  Stack attempt = stack;
  try {
    op.callBoxed(attempt);
  } catch (const c10::NotImplementedError&) {
    return false;
  }
  stack = std::move(attempt);
  return true;
}

}  // namespace

bool has_shape_rule(const Op& op) {
  return find_rule(op) != nullptr;
}

void infer_results(const Op& op, Stack& stack) {
  if (const Rule rule = find_rule(op)) {
    rule(op, stack);
    return;
  }
  if (op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output)) {
    throw NeedsData();
  }
  const std::string& name = op.operator_name().name;
  const bool is_aten = name.starts_with("aten::");
  // Every device's kernel turns a mask into indices here, which the meta kernel cannot.
  const bool takes_masks = name == "aten::_index_put_impl_";
  if (!takes_masks && run_meta_kernel(op, stack)) {
    return;
  }
  if (is_aten && name.ends_with('_') && !op.hasTag(at::Tag::inplace_view) && stack[0].isTensor() &&
      stack[0].toTensor().is_meta() && op.schema().returns().size() == 1) {
    stack.resize(1);
    return;
  }
  // Nothing says whether a custom operator's shapes depend on its data.
  if (!is_aten || name.find("pack") != std::string::npos || name.find("nested") != std::string::npos) {
    throw NeedsData();
  }
  if (op.schema().is_mutable()) {
    if (!op.schema().arguments().back().is_out() || op.schema().returns().empty()) {
      throw NeedsData();
    }
    with_out_arguments(op, stack);
    return;
  }
  if (op.hasTag(at::Tag::pointwise)) {
    elementwise(op, stack);
    return;
  }
  stack = run_on_blanks(op, stack);
}

}  // namespace cleave
