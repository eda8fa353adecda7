#include "kernels/layers/epilogue.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

#include <algorithm>

#include "kernels/layouts.h"
#include "kernels/lowering.h"

namespace cleave::layers {
namespace {

/// Whether an in-place operator of the chain writes to a value that has the full shape, as ATen demands.
bool overwrites_only_whole_tensors(const Expression& expression, const Tensors& tensors, c10::IntArrayRef sizes) {
  c10::SmallVector<bool, 32> is_whole;
  for (const Expression::Term& term : expression.terms) {
    if (term.overwrites && !is_whole[*term.overwrites]) {
      return false;
    }
    is_whole.push_back(term.op == Expression::Op::kTensor
                           ? term.input == tensors.size() || tensors[term.input].sizes() == sizes
                           : std::ranges::any_of(term.operands, [&](std::size_t each) { return is_whole[each]; }));
  }
  return true;
}

/// ATen makes a number's power contiguous, whatever the layout of the exponent.
bool has_a_power_of_a_number(const Expression& expression) {
  return std::ranges::any_of(expression.terms, [&](const Expression::Term& term) {
    return term.op == Expression::Op::kPow && expression.terms[term.operands[0]].op == Expression::Op::kNumber;
  });
}

at::Tensor as_floats(const at::Tensor& vector) {
  const bool is_ready = !vector.defined() || (vector.scalar_type() == c10::kFloat && vector.is_contiguous());
  return is_ready ? vector : vector.to(c10::kFloat).contiguous();
}

const float* floats_in(const at::Tensor& vector) {
  return vector.defined() ? vector.const_data_ptr<float>() : nullptr;
}

}  // namespace

float* thread_buffer(Buffer use, std::int64_t floats) {
  thread_local std::array<at::Tensor, static_cast<std::size_t>(Buffer::kCount)> buffers;
  at::Tensor& buffer = buffers.at(static_cast<std::size_t>(use));
  if (!buffer.defined() || buffer.numel() < floats) {
    buffer.reset();
    buffer = at::detail::empty_cpu({floats}, c10::kFloat);
  }
  return buffer.mutable_data_ptr<float>();
}

std::unique_ptr<Chain> Chain::make(const Recipe& recipe, std::size_t first, std::size_t end) {
  using Kind = Recipe::Operand::Kind;
  const std::size_t sums = recipe.count(Kind::kTensor);
  // The sums are floats, and the chain starts by rounding them to the layer's dtype.
  Recipe chain{{{"aten::to.dtype", {{Kind::kTensor, sums}, {}, {.literal = false}, {.literal = false}, {}}}},
               {end - first}};
  for (std::size_t at = first; at < end; ++at) {
    for (Recipe::Operand& operand : chain.operations.emplace_back(recipe.operations[at]).operands) {
      if (operand.kind == Kind::kResult && operand.index + 1 < first) {
        return nullptr;
      }
      operand.index -= operand.kind == Kind::kResult ? first - 1 : 0;
    }
  }
  const auto lower_for = [&](c10::ScalarType dtype) {
    chain.operations.front().operands[1].literal = dtype;
    return lower(chain);
  };
  std::optional<Expression> for_float = lower_for(c10::kFloat);
  std::optional<Expression> for_bfloat16 = lower_for(c10::kBFloat16);
  if (!for_float || !for_bfloat16 || for_float->norm) {
    return nullptr;
  }
  return std::make_unique<Chain>(*std::move(for_float), *std::move(for_bfloat16), sums);
}

Chain::Chain(Expression for_float, Expression for_bfloat16, std::size_t sums)
    : for_float_(std::move(for_float)),
      for_bfloat16_(std::move(for_bfloat16)),
      sums_(sums),
      in_store_(as_store(for_float_.expression(), sums)) {}

std::optional<Chain::InStore> Chain::as_store(const Expression& expression, std::size_t sums) {
  using Op = Expression::Op;
  InStore in_store;
  const Store unlimited;
  std::size_t latest = 1;  // The cast of the sums.
  for (std::size_t at = latest + 1; at < expression.terms.size(); ++at) {
    const Expression::Term& term = expression.terms[at];
    if (term.operands.empty()) {
      continue;
    }
    const bool is_first = term.operands.front() == latest;
    const Expression::Term& other = expression.terms[is_first ? term.operands.back() : term.operands.front()];
    const std::optional<double> number =
        other.op == Op::kNumber ? expression.numbers[other.input].literal : std::nullopt;
    const bool is_unlimited = in_store.limits.low == unlimited.low && in_store.limits.high == unlimited.high;
    if (term.op == Op::kAdd && latest == 1 && other.op == Op::kTensor && other.input != sums &&
        std::ranges::count(term.operands, latest) == 1) {
      in_store.residual = other.input;
    } else if (is_first && is_unlimited && (term.op == Op::kRelu || (term.op == Op::kAtLeast && number))) {
      in_store.limits.low = static_cast<float>(number.value_or(0));
    } else if (is_first && term.op == Op::kAtMost && number && *number >= in_store.limits.low &&
               in_store.limits.high == unlimited.high) {
      in_store.limits.high = static_cast<float>(*number);
    } else {
      return std::nullopt;
    }
    latest = at;
  }
  return in_store;
}

std::optional<Epilogue> Epilogue::make(const Chain& chain, const Arguments& arguments, const Shape& shape,
                                       const at::Tensor& result, const Machine& machine) {
  const Compiled& compiled = shape.dtype == c10::kFloat ? chain.for_float_ : chain.for_bfloat16_;
  const Expression& expression = compiled.expression();
  c10::SmallVector<TensorType, 16> types;
  for (const at::Tensor& tensor : arguments.tensors) {
    types.push_back(type_of(tensor));
  }
  types.resize(chain.sums_ + 1, {c10::kFloat});
  Epilogue epilogue({});
  epilogue.machine_ = &machine;
  epilogue.code_ = compiled.code_for({types.data(), types.size()});
  const Code* const code = epilogue.code_;
  std::optional<Constants> constants = code == nullptr ? std::nullopt : constants_of(expression, *code, arguments);
  if (!constants || code->streams.front().dtype != shape.dtype ||
      !overwrites_only_whole_tensors(expression, arguments.tensors, shape.sizes) ||
      (!std::ranges::is_sorted(shape.original_order) && has_a_power_of_a_number(expression))) {
    return std::nullopt;
  }
  epilogue.constants_ = *std::move(constants);

  for (const std::int64_t dim : shape.order) {
    epilogue.sizes_.push_back(shape.sizes[dim]);
  }
  const bool has_planes = result.defined() && shape.dtype == c10::kFloat && shape.order.back() != result.dim() - 1 &&
                          result.is_contiguous() && result.size(1) > 1 && result.stride(1) > 1;
  if (has_planes) {
    epilogue.planes_ = result.mutable_data_ptr<float>();
    epilogue.plane_size_ = result.stride(1);
  }
  for (std::size_t at = 0; at < code->streams.size(); ++at) {
    Stream& stream = epilogue.streams_.emplace_back();
    if (at == 0 ? !result.defined() || has_planes : code->streams[at].tensor == chain.sums_) {
      continue;
    }
    const at::Tensor& tensor = at == 0 ? result : arguments.tensors[code->streams[at].tensor];
    if (at > 0 && !(at::is_expandable_to(tensor.sizes(), shape.sizes) && follows_order(tensor, shape.original_order))) {
      return std::nullopt;
    }
    // NOLINTNEXTLINE(*-const-cast): only the result is written to.
    stream.data = const_cast<char*>(static_cast<const char*>(tensor.const_data_ptr()));
    for (const std::int64_t each : shape.order) {
      const std::int64_t dim = each - (std::ssize(shape.sizes) - tensor.dim());
      stream.strides.push_back(dim < 0 || tensor.size(dim) == 1 ? 0 : tensor.stride(dim) * tensor.element_size());
    }
  }
  epilogue.merge_dimensions();

  const auto as_matrix = [](const Stream& stream) {
    return std::pair(reinterpret_cast<float*>(stream.data),
                     stream.strides.front() / static_cast<std::int64_t>(sizeof(float)));
  };
  const bool stores_directly = result.defined() && !has_planes && shape.dtype == c10::kFloat &&
                               epilogue.is_dense_matrix(epilogue.streams_.front());
  if ((stores_directly || has_planes) && chain.in_store_) {
    const bool adds = chain.in_store_->residual.has_value();
    if (!adds || (code->streams.size() == 3 && code->streams[2].dtype == c10::kFloat &&
                  epilogue.is_dense_matrix(epilogue.streams_[2]))) {
      epilogue.code_ = nullptr;
      epilogue.whole_ = chain.in_store_->limits;
      if (adds) {
        std::tie(epilogue.whole_.residual, epilogue.whole_.residual_stride) = as_matrix(epilogue.streams_[2]);
      }
    }
  }
  if (stores_directly) {
    std::tie(epilogue.whole_.data, epilogue.whole_.stride) = as_matrix(epilogue.streams_.front());
  }
  return epilogue;
}

bool Epilogue::is_dense_matrix(const Stream& stream) const {
  return sizes_.size() == 2 && (stream.strides.back() == sizeof(float) || sizes_.back() == 1);
}

/// Leaves as few dimensions for the rows as the streams allow, and at least one.
void Epilogue::merge_dimensions() {
  sizes_.insert(sizes_.begin(), 1);
  for (Stream& stream : streams_) {
    stream.strides.insert(stream.strides.begin(), stream.data == nullptr ? sizes_.size() : 1, 0);
  }
  for (std::size_t inner = sizes_.size() - 2; inner > 0; --inner) {
    const std::size_t outer = inner - 1;
    const auto continues = [&](const Stream& stream) {
      return stream.strides[outer] == stream.strides[inner] * sizes_[inner];
    };
    if (sizes_[inner] != 1 && sizes_[outer] != 1 && !std::ranges::all_of(streams_, continues)) {
      continue;
    }
    for (Stream& stream : streams_) {
      stream.strides.erase(stream.strides.begin() + (sizes_[inner] == 1 ? inner : outer));
    }
    sizes_[outer] *= sizes_[inner];
    sizes_.erase(sizes_.begin() + inner);
  }
}

void Epilogue::scale_and_shift(const at::Tensor& scale, const at::Tensor& shift) {
  scale_ = as_floats(scale);
  shift_ = as_floats(shift);
  whole_.scale = floats_in(scale_);
  whole_.shift = floats_in(shift_);
}

void Epilogue::normalise(const at::Tensor& bias, const std::array<at::Tensor, 4>& weight_bias_mean_variance,
                         double epsilon) {
  const std::array<at::Tensor, 5> vectors{
      as_floats(weight_bias_mean_variance[0]), as_floats(weight_bias_mean_variance[1]),
      as_floats(weight_bias_mean_variance[2]), as_floats(weight_bias_mean_variance[3]), as_floats(bias)};
  const std::int64_t columns = sizes_.back();
  scale_ = at::detail::empty_cpu({2, columns}, c10::kFloat);
  auto* const scale = scale_.mutable_data_ptr<float>();
  machine_->routines->fold_norm({floats_in(vectors[0]), floats_in(vectors[1]), floats_in(vectors[2]),
                                 floats_in(vectors[3]), floats_in(vectors[4]), static_cast<float>(epsilon), columns},
                                scale, scale + columns);
  whole_.scale = scale;
  whole_.shift = scale + columns;
}

Store from_column(Store store, std::int64_t column) {
  store.data += store.data == nullptr ? 0 : column;
  store.scale += store.scale == nullptr ? 0 : column;
  store.shift += store.shift == nullptr ? 0 : column;
  store.residual += store.residual == nullptr ? 0 : column;
  return store;
}

void Epilogue::run(const Block& block, c10::function_ref<void(const Store&)> compute) const {
  Store store = from_column(whole_, block.column);
  if (store.data == nullptr) {
    store.data = thread_buffer(Buffer::kSums, block.rows * block.columns);
    store.stride = block.columns;
  } else {
    store.data += block.row * store.stride;
  }
  store.residual += store.residual == nullptr ? 0 : block.row * store.residual_stride;
  compute(store);
  finish(block, store.data, store.stride);
  for (std::int64_t done = 0; planes_ != nullptr && done < block.rows;) {
    const std::int64_t image = (block.row + done) / plane_size_;
    const std::int64_t pixel = (block.row + done) % plane_size_;
    const std::int64_t rows = std::min(block.rows - done, plane_size_ - pixel);
    machine_->routines->transpose({store.data + (done * store.stride), store.stride, rows, block.columns},
                                  planes_ + (((image * sizes_.back()) + block.column) * plane_size_) + pixel,
                                  plane_size_);
    done += rows;
  }
}

void Epilogue::finish(const Block& block, float* sums, std::int64_t stride) const {
  if (code_ == nullptr) {
    return;
  }
  const std::size_t count = streams_.size();
  const std::size_t innermost = sizes_.size() - 2;
  std::array<char*, kMostStreams> data{};
  std::array<std::int64_t, 2 * kMostStreams> strides{};
  for (std::int64_t done = 0; done < block.rows;) {
    const std::int64_t row = block.row + done;
    for (std::size_t i = 0; i < count; ++i) {
      const Stream& stream = streams_[i];
      if (stream.data == nullptr) {
        data[i] = reinterpret_cast<char*>(sums + (done * stride));
        strides[i] = sizeof(float);
        strides[count + i] = stride * strides[i];
        continue;
      }
      strides[i] = stream.strides.back();
      strides[count + i] = stream.strides[innermost];
      data[i] = stream.data + (block.column * strides[i]);
      std::int64_t rest = row;
      for (std::size_t dim = innermost + 1; dim-- > 0; rest /= sizes_[dim]) {
        data[i] += rest % sizes_[dim] * stream.strides[dim];
      }
    }
    const std::int64_t rows = std::min(block.rows - done, sizes_[innermost] - (row % sizes_[innermost]));
    machine_->run(*code_, constants_.data(), {data.data(), strides.data(), block.columns, rows});
    done += rows;
  }
}

}  // namespace cleave::layers
