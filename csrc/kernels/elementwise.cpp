#include "kernels/elementwise.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/functional.h>
#include <c10/util/TypeCast.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <cmath>

namespace cleave {
namespace {

using Op = Expression::Op;

/// Rounds with c10's own conversion, as PyTorch versions differ: some go from double to 16 bits by way of a float.
double rounded(double value, c10::ScalarType dtype) {
  // clang-format off
  switch (dtype) {
    case c10::kFloat: return static_cast<float>(value);
    case c10::kBFloat16: return c10::convert<c10::BFloat16>(value);
    case c10::kHalf: return c10::convert<c10::Half>(value);
    case c10::kBool: return value != 0 ? 1 : 0;
    default: return value;
  }
  // clang-format on
}

/// The shape that the inputs broadcast to. Nullopt unless all outputs have it, and in-place results fit their targets.
std::optional<c10::DimVector> common_shape(const Expression& expression, const Tensors& tensors) {
  struct Extent {
    std::int64_t dimensions = 0;
    std::uint64_t long_ones = 0;  ///< A bit for each dimension that is not 1, from the last.
    bool operator==(const Extent&) const = default;
  };
  c10::DimVector reversed;
  c10::SmallVector<Extent, 32> extents;
  Extent whole;
  for (const Expression::Term& term : expression.terms) {
    Extent extent;
    const c10::IntArrayRef sizes = term.op == Op::kTensor ? tensors[term.input].sizes() : c10::IntArrayRef();
    reversed.resize(std::max(reversed.size(), sizes.size()), 1);
    for (std::size_t back = 0; back < sizes.size(); ++back, ++extent.dimensions) {
      const std::int64_t size = sizes[sizes.size() - 1 - back];
      if (size == 0 || back >= 64 || (size != 1 && reversed[back] != 1 && reversed[back] != size)) {
        return std::nullopt;
      }
      reversed[back] = std::max(reversed[back], size);
      extent.long_ones |= std::uint64_t{size != 1} << back;
    }
    for (const std::size_t operand : term.operands) {
      extent = {std::max(extent.dimensions, extents[operand].dimensions),
                extent.long_ones | extents[operand].long_ones};
    }
    extents.push_back(extent);
    if (extents[term.overwrites.value_or(extents.size() - 1)] != extent) {
      return std::nullopt;
    }
    whole = {std::max(whole.dimensions, extent.dimensions), whole.long_ones | extent.long_ones};
  }
  if (reversed.empty() ||
      std::ranges::any_of(expression.outputs, [&](std::size_t each) { return extents[each] != whole; })) {
    return std::nullopt;
  }
  return c10::DimVector(reversed.rbegin(), reversed.rend());
}

bool is_expanded(const at::Tensor& tensor) {
  return at::has_internal_overlap(tensor) == at::MemOverlap::Yes;
}

bool is_permuted(const at::Tensor& tensor) {
  std::vector<std::int64_t> strides = tensor.squeeze().strides().vec();
  std::erase(strides, 0);
  return !std::ranges::is_sorted(strides, std::greater{});
}

/// Each output's strides, which a later `view` may rely on. ATen's iterator works them out, operator by operator.
Compiled::Strides strides_of(const Expression& expression, const Tensors& tensors) {
  // Give up: an operator that converts an expanded operand makes it dense, which then affects the dimension order.
  if (std::ranges::any_of(tensors, is_expanded) && std::ranges::any_of(tensors, is_permuted)) {
    return std::nullopt;
  }
  std::vector<at::Tensor> layouts;
  for (const Expression::Term& term : expression.terms) {
    const auto is_laid_out = [&](std::size_t each) { return layouts[each].dim() > 0; };
    const auto first = std::ranges::find_if(term.operands, is_laid_out);
    if (term.operands.empty()) {
      const at::Tensor* input = term.op == Op::kTensor ? &tensors[term.input] : nullptr;
      layouts.push_back(input == nullptr ? allocate({}, {}, c10::kByte, c10::kMeta)
                                         : allocate(input->sizes(), input->strides(), c10::kByte, c10::kMeta));
    } else if (term.op == Op::kPow && expression.terms[term.operands[0]].op == Op::kNumber) {
      const c10::IntArrayRef sizes = layouts[term.operands[1]].sizes();
      layouts.push_back(allocate(sizes, c10::contiguous_strides(sizes), c10::kByte, c10::kMeta));
    } else if (term.overwrites || first == term.operands.end() ||
               (std::none_of(first + 1, term.operands.end(), is_laid_out) &&
                layouts[*first].is_non_overlapping_and_dense())) {
      layouts.push_back(
          at::Tensor(layouts[term.overwrites.value_or(first == term.operands.end() ? term.operands[0] : *first)]));
    } else {
      at::Tensor result;
      at::TensorIteratorConfig config;
      config.set_check_mem_overlap(false).add_output(result);
      for (const std::size_t each : term.operands) {
        config.add_const_input(layouts[each]);
      }
      result = config.build().output();
      layouts.push_back(result);
    }
    if (!term.operands.empty() && !layouts.back().is_non_overlapping_and_dense()) {
      return std::nullopt;
    }
  }
  return c10::fmap(expression.outputs, [&](std::size_t each) { return c10::DimVector(layouts[each].strides()); });
}

/// Stores an output in an input that is dead by then, if one fits. That saves an allocation and its cache misses.
at::Tensor reuse_or_allocate(const Code& code, std::size_t output, const Arguments& arguments, c10::IntArrayRef sizes,
                             c10::IntArrayRef strides, c10::Device device) {
  const Code::Stream& wanted = code.streams[output];
  for (const Code::Stream& stream : std::span(code.streams).subspan(code.outputs)) {
    const at::Tensor& input = arguments.tensors[stream.tensor];
    if (stream.dtype == wanted.dtype && stream.last_use < wanted.last_use && input.sizes() == sizes &&
        input.strides() == strides && can_hold_a_result(input)) {
      return input;
    }
  }
  return allocate(sizes, strides, wanted.dtype, device, arguments.uses_arena);
}

void execute(const Code& code, const Constants& constants, const Tensors& outputs, const Tensors& inputs,
             const Machine& machine) {
  c10::SmallVector<const at::Tensor*, 8> streams;
  for (std::size_t i = 0; i < code.streams.size(); ++i) {
    streams.push_back(i < code.outputs ? &outputs[i] : &inputs[code.streams[i].tensor]);
  }
  const at::Tensor& first = outputs[0];
  const auto is_alike = [&](const at::Tensor* each) {
    return each->sizes() == first.sizes() && each->strides() == first.strides();
  };
  if (first.numel() < kGrain && std::ranges::all_of(streams, is_alike)) {  // An iterator would take longer to build.
    std::array<char*, kMostStreams> data{};
    std::array<std::int64_t, 2 * kMostStreams> strides{};
    for (std::size_t i = 0; i < streams.size(); ++i) {
      data[i] = const_cast<char*>(static_cast<const char*>(streams[i]->const_data_ptr()));  // NOLINT(*-const-cast)
      strides[i] = streams[i]->element_size();
    }
    machine.run(code, constants.data(), {data.data(), strides.data(), first.numel(), 1});
    return;
  }
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).check_all_same_dtype(false).resize_outputs(false);
  for (std::size_t i = 0; i < streams.size(); ++i) {
    if (i < code.outputs) {
      config.add_output(*streams[i]);
    } else {
      config.add_const_input(*streams[i]);
    }
  }
  config.build().for_each(
      [&](char** data, const std::int64_t* strides, std::int64_t columns, std::int64_t rows) {
        machine.run(code, constants.data(), {data, strides, columns, rows});
      },
      kGrain);
}

}  // namespace

std::optional<Constants> constants_of(const Expression& expression, const Code& code, const Arguments& arguments) {
  Constants constants;
  for (const Code::Constant& constant : code.constants) {
    const Expression::Term& term = expression.terms[constant.term];
    double value = 0;
    if (term.op == Op::kTensor) {
      const at::Tensor& tensor = arguments.tensors[term.input];
      value = tensor.is_meta()                       ? 0
              : tensor.scalar_type() == c10::kDouble ? *tensor.const_data_ptr<double>()
                                                     : tensor.item<double>();
    } else {
      const auto& [literal, is_int, input] = expression.numbers[term.input];
      value = literal ? *literal : is_int ? static_cast<double>(arguments.ints[input]) : arguments.floats[input];
    }
    const double largest = constant.rounded_to == c10::kHalf       ? double{std::numeric_limits<c10::Half>::max()}
                           : constant.rounded_to == c10::kBFloat16 ? double{std::numeric_limits<c10::BFloat16>::max()}
                           : constant.rounded_to == c10::kFloat    ? std::numeric_limits<float>::max()
                                                                   : std::numeric_limits<double>::max();
    if (!std::isinf(value) && !(std::abs(value) <= largest)) {
      return std::nullopt;
    }
    constants.push_back(rounded(value, constant.rounded_to));
  }
  return constants;
}

std::optional<Tensors> run_elementwise(const Compiled& compiled, Arguments& arguments, const Machine& machine) {
  const Expression& expression = compiled.expression();
  const Tensors& inputs = arguments.tensors;
  c10::SmallVector<TensorType, 8> types;
  for (const at::Tensor& input : inputs) {
    types.push_back(type_of(input));
  }
  const Code* code = compiled.code_for({types.data(), types.size()});
  const std::optional<c10::DimVector> shape = code == nullptr ? std::nullopt : common_shape(expression, inputs);
  const std::optional<Constants> constants = shape ? constants_of(expression, *code, arguments) : std::nullopt;
  if (!shape || !constants) {
    return std::nullopt;
  }
  const bool all_contiguous = std::ranges::all_of(inputs, [](const at::Tensor& each) { return each.is_contiguous(); });
  const auto strides =
      all_contiguous ? std::nullopt : compiled.strides_for(inputs, [&] { return strides_of(expression, inputs); });
  if (!all_contiguous && !strides) {
    return std::nullopt;
  }
  const c10::Device device = std::ranges::any_of(inputs, &at::Tensor::is_meta) ? c10::kMeta : c10::kCPU;
  Tensors outputs;
  for (std::size_t i = 0; i < code->outputs; ++i) {
    outputs.push_back(reuse_or_allocate(*code, i, arguments, *shape,
                                        strides ? (*strides)[i] : c10::contiguous_strides(*shape), device));
  }
  if (device.is_cpu()) {
    execute(*code, *constants, outputs, inputs, machine);
  }
  return outputs;
}

}  // namespace cleave
