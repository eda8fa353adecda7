#include "kernels/norm.h"

#include <ATen/core/functional.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <cmath>
#include "ir/in_parallel.h"

namespace cleave {
namespace {

using Op = Expression::Op;

/// The inputs of the last pass. A layer norm computes (x - shift) * scale * weight + bias. A group norm has one
/// factor and one offset for each channel, and computes x * scale + shift.
enum Input : std::uint8_t { kX, kShift, kScale, kWeight, kBias, kInputs };

Expression sum_of_two() {
  return {{{.op = Op::kTensor, .input = 0}, {.op = Op::kTensor, .input = 1}, {Op::kAdd, {0, 1}}}, {}, {2}, {}};
}

Expression last_pass(const Expression& whole, const Expression::Norm& norm) {
  Expression pass;
  const std::size_t x = pass.add({.op = Op::kTensor, .input = kX});
  std::size_t result = x;
  const auto apply = [&](Op op, Input input) {
    result = pass.add({op, {result, pass.add({.op = Op::kTensor, .input = input})}});
  };
  if (norm.groups > 0) {
    apply(Op::kMul, kScale);
    apply(Op::kAdd, kShift);
  } else {
    apply(Op::kSub, kShift);
    apply(Op::kMul, kScale);
  }
  if (norm.groups == 0 && norm.weight) {
    apply(Op::kMul, kWeight);
  }
  if (norm.groups == 0 && norm.bias) {
    apply(Op::kAdd, kBias);
  }
  const std::size_t normed = pass.add({Op::kCastLike, {result, x}});
  for (std::size_t term = norm.term + 1; term < whole.terms.size(); ++term) {
    pass.add({whole.terms[term].op, c10::fmap(whole.terms[term].operands, [&](std::size_t each) {
                return each < norm.term ? x : each - norm.term + normed;
              })});
  }
  pass.outputs = {pass.terms.size() - 1};
  return pass;
}

const char* bytes_of(const at::Tensor& tensor) {
  return static_cast<const char*>(tensor.const_data_ptr());
}

/// One tensor of a `Patch`: its address, and its strides in bytes along a row and from row to row.
struct View {
  const char* data;
  std::int64_t along;
  std::int64_t across;
};

View each_column(const at::Tensor& all) {
  return all.defined() ? View{bytes_of(all), all.element_size(), 0} : View{};
}

/// Runs code that has one output and no constants. `views` has the output, and then the expression's input tensors.
void run_code(const Machine& machine, const Code& code, std::span<const View> views, std::int64_t columns,
              std::int64_t rows) {
  std::array<char*, kInputs + 1> data{};
  std::array<std::int64_t, 2 * (kInputs + 1)> strides{};
  for (std::size_t i = 0; i < code.streams.size(); ++i) {
    const View& view = views[i == 0 ? 0 : 1 + code.streams[i].tensor];
    data[i] = const_cast<char*>(view.data);  // NOLINT(*-const-cast): only the first is written to.
    strides[i] = view.along;
    strides[code.streams.size() + i] = view.across;
  }
  machine.run(code, nullptr, {data.data(), strides.data(), columns, rows});
}

}  // namespace

/// The state of one call. A row is the set of elements that are normalised together.
struct NormKernel::Pass {
  const NormKernel& kernel;
  const Machine& machine;
  const Code* sum_code;
  const Code& finish_code;
  std::array<const char*, 2> addends;
  const char* sum;  ///< The norm's input. With two addends, their sum is written here first.
  const char* result;
  at::Tensor weight;  ///< For a group norm, as doubles.
  at::Tensor bias;
  c10::ScalarType dtype;
  std::int64_t columns;
  std::int64_t channels;  ///< The channels in one row of a group norm, and 1 for a layer norm.

  template <class T>
  void run(std::int64_t first, std::int64_t last) const {
    constexpr std::int64_t kBatchBytes = 12 << 10;
    const auto size = static_cast<std::int64_t>(c10::elementSize(dtype));
    const std::int64_t batch = std::clamp<std::int64_t>(kBatchBytes / (columns * size), 1, last - first);
    std::vector<Moments> moments(batch);
    std::vector<T> shifts(batch * channels);
    std::vector<T> scales(batch * channels);
    for (std::int64_t row = first; row < last; row += batch) {
      const std::int64_t rows = std::min(batch, last - row);
      const std::int64_t length = columns / channels;
      const auto dense = [&](const char* data) { return View{data + (row * columns * size), size, length * size}; };
      if (sum_code != nullptr) {
        run_code(machine, *sum_code, std::array{dense(sum), dense(addends[0]), dense(addends[1])}, rows * columns, 1);
      }
      machine.measure(dtype, dense(sum).data, columns, rows, moments.data());
      if (kernel.is_plain_layer_norm_) {
        const auto upcoming = [&](const char* data) {
          return dense(data).data + (std::min(rows, last - row - rows) * columns * size);
        };
        machine.normalise({dtype,
                           dense(sum).data,
                           const_cast<char*>(dense(result).data),  // NOLINT(*-const-cast)
                           each_column(weight).data,
                           each_column(bias).data,
                           {upcoming(addends[0]), upcoming(addends[1])},
                           columns,
                           kernel.norm_.epsilon,
                           std::span(moments).first(rows)});
        continue;
      }
      for (std::int64_t i = 0; i < rows; ++i) {
        set_factors(row + i, moments[i], &shifts[i * channels], &scales[i * channels]);
      }
      const auto each_row = [](const std::vector<T>& all) {
        return View{reinterpret_cast<const char*>(all.data()), 0, sizeof(T)};
      };
      run_code(machine, finish_code,
               std::array{dense(result), dense(sum), each_row(shifts), each_row(scales), each_column(weight),
                          each_column(bias)},
               length, rows * channels);
    }
  }

  template <class T>
  void set_factors(std::int64_t row, const Moments& moments, T* shifts, T* scales) const {
    const Expression::Norm& norm = kernel.norm_;
    const double scale = 1 / std::sqrt(moments.variance + norm.epsilon);
    if (norm.groups == 0) {
      *shifts = static_cast<T>(moments.mean);
      *scales = static_cast<T>(scale);
      return;
    }
    const std::int64_t first = row % norm.groups * channels;
    const double* weights = weight.defined() ? weight.const_data_ptr<double>() + first : nullptr;
    const double* biases = bias.defined() ? bias.const_data_ptr<double>() + first : nullptr;
    for (std::int64_t channel = 0; channel < channels; ++channel) {
      scales[channel] = static_cast<T>(scale * (weights == nullptr ? 1 : weights[channel]));
      shifts[channel] = static_cast<T>((biases == nullptr ? 0 : biases[channel]) - (moments.mean * scales[channel]));
    }
  }
};

std::unique_ptr<NormKernel> NormKernel::make(const Expression& expression) {
  if (!expression.norm) {
    return nullptr;
  }
  const std::vector<Expression::Term>& terms = expression.terms;
  const std::size_t norm = expression.norm->term;
  const std::size_t x = terms[norm].operands[0];
  const auto is_tensor = [&](std::size_t term) { return terms[term].op == Op::kTensor; };
  const auto is_gate = [&](const Expression::Term& term) {
    return (term.op == Op::kSigmoid || term.op == Op::kSilu || term.op == Op::kMul) &&
           std::ranges::all_of(term.operands, [&](std::size_t each) { return each == x || each >= norm; });
  };
  const bool sums = terms[x].op == Op::kAdd && std::ranges::all_of(terms[x].operands, is_tensor);
  const std::vector<std::size_t> last{terms.size() - 1};
  const std::vector<std::size_t> both{x, terms.size() - 1};
  if (!(is_tensor(x) || sums) || !std::ranges::all_of(std::span(terms).subspan(norm + 1), is_gate) ||
      !(expression.outputs == last || (sums && expression.outputs == both))) {
    return nullptr;
  }
  return std::unique_ptr<NormKernel>(new NormKernel(expression, *expression.norm));
}

NormKernel::NormKernel(const Expression& expression, Expression::Norm norm)
    : norm_(std::move(norm)),
      returns_sum_(expression.outputs.size() == 2),
      is_plain_layer_norm_(norm_.groups == 0 && norm_.term + 1 == expression.terms.size()),
      sum_(sum_of_two()),
      finish_(last_pass(expression, norm_)) {
  const Expression::Term& x = expression.terms[expression.terms[norm_.term].operands[0]];
  addends_ = x.op == Op::kTensor
                 ? std::vector{x.input}
                 : c10::fmap(x.operands, [&](std::size_t each) { return expression.terms[each].input; });
}

bool NormKernel::takes(const Tensors& tensors) const {
  const at::Tensor& x = tensors[addends_[0]];
  const std::size_t rank = x.dim();
  const bool fits = norm_.groups > 0
                        ? rank >= 2 && x.size(1) % norm_.groups == 0 && x.numel() > x.size(1)
                        : rank >= norm_.shape.size() && x.sizes().slice(rank - norm_.shape.size()) == norm_.shape;
  const auto is_parameter = [&](std::optional<std::size_t> index) {
    return !index ||
           tensors[*index].sizes() == (norm_.groups > 0 ? x.sizes().slice(1, 1) : c10::IntArrayRef(norm_.shape));
  };
  const auto is_like_x = [&](const at::Tensor& each) {
    return each.is_contiguous() && each.scalar_type() == x.scalar_type() && each.device() == x.device();
  };
  return fits && x.numel() > 0 && x.is_floating_point() && is_parameter(norm_.weight) && is_parameter(norm_.bias) &&
         tensors[addends_.back()].sizes() == x.sizes() && std::ranges::all_of(tensors, is_like_x);
}

std::optional<Tensors> NormKernel::run(Arguments& arguments, const Machine& machine) const {
  const Tensors& tensors = arguments.tensors;
  const at::Tensor& x = tensors[addends_[0]];
  const c10::ScalarType dtype = x.scalar_type();
  const TensorType wide{dtype == c10::kDouble ? c10::kDouble : c10::kFloat};
  const Code* finish = takes(tensors)
                           ? finish_.code_for(std::array<TensorType, kInputs>{{{dtype}, wide, wide, {dtype}, {dtype}}})
                           : nullptr;
  if (finish == nullptr) {
    return std::nullopt;
  }
  const auto reuse_or_allocate = [&] {  // A row of a result is stored after the last read of that row of any input.
    for (const std::size_t addend : addends_) {
      const at::Tensor& input = tensors[addend];
      if (addend != norm_.weight && addend != norm_.bias && can_hold_a_result(input)) {
        return input;
      }
    }
    return allocate(x.sizes(), c10::contiguous_strides(x.sizes()), dtype, x.device(), arguments.uses_arena);
  };
  Tensors outputs{reuse_or_allocate()};
  if (returns_sum_) {
    outputs.push_back(reuse_or_allocate());
  }
  if (x.is_meta()) {
    return outputs;
  }

  const bool sums = addends_.size() == 2;
  const auto parameter = [&](std::optional<std::size_t> index) {
    return !index ? at::Tensor() : norm_.groups > 0 ? tensors[*index].to(c10::kDouble) : tensors[*index];
  };
  const std::int64_t columns =
      norm_.groups > 0 ? x.numel() / x.size(0) / norm_.groups : c10::multiply_integers(norm_.shape);
  const Pass pass{*this,
                  machine,
                  sums ? sum_.code_for(std::array<TensorType, 2>{{{dtype}, {dtype}}}) : nullptr,
                  *finish,
                  {bytes_of(x), bytes_of(tensors[addends_.back()])},
                  bytes_of(sums ? outputs.front() : x),
                  bytes_of(outputs.back()),
                  parameter(norm_.weight),
                  parameter(norm_.bias),
                  dtype,
                  columns,
                  norm_.groups > 0 ? x.size(1) / norm_.groups : 1};
  in_parallel(x.numel() / columns, std::max<std::int64_t>(kGrain / columns, 1),
              [&](std::int64_t first, std::int64_t last) {
                if (dtype == c10::kDouble) {
                  pass.run<double>(first, last);
                } else {
                  pass.run<float>(first, last);
                }
              });
  return outputs;
}

}  // namespace cleave
