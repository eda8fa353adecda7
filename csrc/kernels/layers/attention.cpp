// Attention in its three forms, and products of two activations. A block of queries goes through both products and the
// softmax between them, so that the scores never exist whole.

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <cmath>

#include "ir/in_parallel.h"
#include "kernels/layers/layer.h"
#include "kernels/layers/matrices.h"

namespace cleave::layers {
namespace {

/// A batch of matrices. Each is a *head*, numbered through all dimensions but the last two.
struct Heads {
  at::Tensor tensor;
  std::int64_t repeats = 1;  ///< How many consecutive heads of queries share one of these.

  [[nodiscard]] std::int64_t offset_of(std::int64_t head) const {
    std::int64_t offset = 0;
    head /= repeats;
    for (std::int64_t dim = tensor.dim() - 3; dim >= 0; head /= tensor.size(dim--)) {
      offset += head % tensor.size(dim) * tensor.stride(dim);
    }
    return offset;
  }
};

struct Attention {
  Heads queries;
  Heads keys;  ///< Transposed, with a column for each key.
  Heads values;
  Heads result;  ///< Of floats, with dense rows.
  float scale = 1;
  const Epilogue* on_scores = nullptr;
  bool is_causal = false;
  bool zeros_if_all_masked = false;
};

/// The state of one thread, which keeps a head's packed keys and values while it goes through that head's queries.
class Attender {
 public:
  Attender(const Attention& attention, const LayerRoutines& routines)
      : attention_(attention),
        routines_(routines),
        length_(attention.queries.tensor.size(-2)),
        scales_(attention.keys.tensor.size(-1), attention.scale) {}

  void attend(std::int64_t head, std::int64_t first, std::int64_t count) {
    const Matrix keys = matrix_in(attention_.keys.tensor, /*transposed=*/false, attention_.keys.offset_of(head));
    const Matrix values = matrix_in(attention_.values.tensor, /*transposed=*/false, attention_.values.offset_of(head));
    const bool has_few_queries = length_ <= kFewRows;
    const bool packs_keys = !has_few_queries || keys.depth_stride != 1;
    const bool packs_values = !has_few_queries || values.column_stride != 1;
    float* const key_panels = packs_keys ? packed(keys, Buffer::kPanels, packed_keys_) : nullptr;
    float* const value_panels = packs_values ? packed(values, Buffer::kValuePanels, packed_values_) : nullptr;

    // Whole panels of keys are left out, as the last one's width follows from the number of columns.
    const std::int64_t seen =
        attention_.is_causal ? std::min(keys.columns, round_up(first + count, routines_.panel_width)) : keys.columns;
    const std::int64_t stride = round_up(seen, kColumnPadding) | kColumnPadding;  // Off the same cache sets.
    float* const scores = thread_buffer(Buffer::kScores, count * stride);
    const auto* const queries = attention_.queries.tensor.const_data_ptr<float>() + attention_.queries.offset_of(head);
    set_rows(first, count, attention_.queries.tensor.stride(-2), keys.depth);
    const Store into_scores{scores, stride, scales_.data()};
    if (packs_keys) {
      routines_.multiply({queries, rows_, stretches(), key_panels, keys.depth, seen, into_scores});
    } else {
      routines_.multiply_unpacked(queries, rows_, {keys.data, keys.dtype, keys.depth, seen, 1, keys.column_stride},
                                  into_scores);
    }

    if (attention_.on_scores != nullptr) {
      attention_.on_scores->finish({(head * length_) + first, count, 0, seen}, scores, stride);
    }
    routines_.softmax({{scores, stride, count, seen},
                       scores,
                       attention_.is_causal ? first + 1 : seen,
                       attention_.zeros_if_all_masked});

    const at::Tensor& result = attention_.result.tensor;
    const Store into_result{
        result.mutable_data_ptr<float>() + attention_.result.offset_of(head) + (first * result.stride(-2)),
        result.stride(-2)};
    set_rows(0, count, stride, seen);
    if (packs_values) {
      routines_.multiply({scores, rows_, stretches(), value_panels, values.depth, values.columns, into_result});
    } else {
      routines_.multiply_unpacked(
          scores, rows_, {values.data, values.dtype, seen, values.columns, values.depth_stride, 1}, into_result);
    }
  }

 private:
  float* packed(const Matrix& matrix, Buffer use, const void*& latest) const {
    float* const panels = thread_buffer(use, packed_size(matrix.depth, matrix.columns));
    if (std::exchange(latest, matrix.data) != matrix.data) {
      routines_.pack(matrix, panels);
    }
    return panels;
  }

  void set_rows(std::int64_t first, std::int64_t count, std::int64_t stride, std::int64_t terms) {
    rows_.resize(count);
    for (std::int64_t row = 0; row < count; ++row) {
      rows_[row] = (first + row) * stride;
    }
    stretches_.clear();
    add_stretch(stretches_, 0, terms);
  }

  [[nodiscard]] std::span<const Stretch> stretches() const { return {stretches_.data(), stretches_.size()}; }

  const Attention& attention_;
  const LayerRoutines& routines_;
  std::int64_t length_;
  std::vector<float> scales_;
  std::vector<std::int64_t> rows_;
  Stretches stretches_;
  const void* packed_keys_ = nullptr;
  const void* packed_values_ = nullptr;
};

/// `result` is of any dtype that the layers take.
void attend(Attention attention, const LayerRoutines& routines) {
  constexpr std::int64_t kScoresAtOnce = 32 << 10;
  const at::Tensor result = attention.result.tensor;
  if (result.scalar_type() != c10::kFloat) {
    attention.result.tensor = at::empty_like(result, c10::kFloat);
  }
  rows_of(attention.queries.tensor);
  const std::int64_t length = result.size(-2);
  const std::int64_t heads = result.numel() / (length * result.size(-1));
  const std::int64_t keys = attention.keys.tensor.size(-1);
  const std::int64_t most = std::clamp<std::int64_t>(kScoresAtOnce / keys / 6 * 6, 24, 72);
  const std::int64_t blocks = (length + most - 1) / most;
  const std::int64_t threads = threads_for(2.0 * static_cast<double>(heads * std::max(length, kFewRows)) *
                                           static_cast<double>(keys * result.size(-1)));
  in_parallel(heads * blocks, std::max<std::int64_t>(heads * blocks / threads, 1),
              [&](std::int64_t first, std::int64_t end) {
                Attender attender(attention, routines);
                for (std::int64_t item = first; item < end; ++item) {
                  const std::int64_t row = item % blocks * most;
                  attender.attend(item / blocks, row, std::min(most, length - row));
                }
              });
  if (result.scalar_type() != c10::kFloat) {
    result.copy_(attention.result.tensor);
  }
}

/// Whether `operands` are those of a product of two batches of matrices that the kernels take.
bool is_batched_product(const Operands& operands, c10::IntArrayRef left, c10::ScalarType dtype) {
  const at::Tensor& right = operands.tensor(1);
  const std::size_t rank = left.size();
  return suits_layers(right) && right.scalar_type() == dtype && rank >= 3 && right.dim() == std::ssize(left) &&
         (rank == 3 || operands.name() == "matmul") && right.size(-2) == left.back() &&
         right.sizes().slice(0, rank - 2) == left.slice(0, rank - 2) && !is_left_to_aten(dtype, left[rank - 2]);
}

c10::DimVector with_columns(c10::IntArrayRef sizes, std::int64_t columns) {
  c10::DimVector result(sizes);
  result.back() = columns;
  return result;
}

/// An epilogue for scores, which stay in float32 whatever the model's dtype.
std::optional<Epilogue> for_scores(const Chain& chain, const Arguments& arguments, c10::IntArrayRef sizes,
                                   const Machine& machine) {
  return Epilogue::make(chain, arguments, {sizes, c10::kFloat, natural_order(std::ssize(sizes)), {}}, {}, machine);
}

const Chain& chain_for_mask(const at::Tensor& mask) {
  const auto chain_of = [](std::string_view text) { return Chain::make(Recipe::parse(text), 1, 2); };
  static const std::unique_ptr<Chain> kSelects = chain_of("1;scores t0;aten::where.ScalarOther t0 s0 d-inf;return s1");
  static const std::unique_ptr<Chain> kAdds = chain_of("1;scores t0;aten::add.Tensor s0 t0 1;return s1");
  return mask.scalar_type() == c10::kBool ? *kSelects : *kAdds;
}

/// Multiplies the rows of `input` with a linear layer's weights.
at::Tensor project(at::Tensor input, const at::Tensor& weight, const at::Tensor& bias, const LayerRoutines& routines) {
  const c10::DimVector sizes = with_columns(input.sizes(), weight.size(0));
  at::Tensor result = allocate(sizes, c10::contiguous_strides(sizes), c10::kFloat, c10::kCPU);
  Epilogue epilogue({result.mutable_data_ptr<float>(), sizes.back()});
  epilogue.scale_and_shift({}, bias);
  std::shared_ptr<const Tensors> packed;
  const RightSide right = weight_side(weight, /*transposed=*/true, result.numel() / sizes.back(), routines, packed);
  multiply(rows_of(input), right, epilogue, routines);
  return result;
}

}  // namespace

std::optional<Tensors> run_attention(const LayerCall& call) {
  const Operands operands = call.operands(0);
  const at::Tensor& queries = operands.tensor(0);
  const at::Tensor& keys = operands.tensor(1);
  const at::Tensor& values = operands.tensor(2);
  const at::Tensor& mask = operands.tensor(3);
  // Only the calls that ATen gives to its flash kernel, as that decides the result's strides.
  const auto is_regular = [&](const at::Tensor& each) {
    return suits_layers(each) && each.dim() == 4 && each.scalar_type() == queries.scalar_type() &&
           each.stride(3) == 1 && each.size(0) == queries.size(0) && each.size(3) == queries.size(3);
  };
  if (!is_regular(queries) || !is_regular(keys) || !is_regular(values) || keys.sizes() != values.sizes() ||
      operands.number(4) != 0 || !at::globalContext().userEnabledFlashSDP() ||
      is_left_to_aten(queries.scalar_type(), queries.size(2))) {
    return std::nullopt;
  }
  const std::int64_t repeats = queries.size(1) / keys.size(1);
  const bool is_causal = operands.number(5) != 0;
  if (repeats * keys.size(1) != queries.size(1) || (repeats > 1 && operands.number(7) == 0)) {
    return std::nullopt;
  }
  std::optional<Epilogue> on_scores;
  if (mask.defined()) {
    const bool is_taken = !is_causal && (mask.dim() == 2 || mask.dim() == 4) && !mask.requires_grad() &&
                          (mask.scalar_type() == c10::kBool || mask.scalar_type() == queries.scalar_type());
    on_scores =
        is_taken ? for_scores(chain_for_mask(mask), {{mask}}, with_columns(queries.sizes(), keys.size(2)), call.machine)
                 : std::nullopt;
    if (!on_scores) {
      return std::nullopt;
    }
  }
  // As `empty_like` has them.
  const c10::DimVector strides(queries.is_non_overlapping_and_dense()
                                   ? queries.strides().vec()
                                   : at::infer_dense_strides(queries.sizes(), queries.strides()));
  at::Tensor result = allocate(queries.sizes(), strides, queries.scalar_type(), c10::kCPU);
  if (result.stride(3) != 1) {
    return std::nullopt;
  }
  const auto scale = static_cast<float>(operands.number(6).value_or(1 / std::sqrt(queries.size(3))));
  attend({{queries},
          {keys.transpose(2, 3), repeats},
          {values, repeats},
          {result},
          scale,
          on_scores ? &*on_scores : nullptr,
          is_causal,
          /*zeros_if_all_masked=*/true},
         call.routines());
  return Tensors{std::move(result)};
}

std::optional<Tensors> run_written_attention(const LayerCall& call) {
  const at::Tensor& queries = call.operands(0).tensor(0);
  if (!suits_layers(queries) || !is_batched_product(call.operands(0), queries.sizes(), queries.scalar_type())) {
    return std::nullopt;
  }
  const at::Tensor& keys = call.operands(0).tensor(1);
  const c10::DimVector sizes = with_columns(queries.sizes(), keys.size(-1));
  const c10::ScalarType dtype = queries.scalar_type();
  const Operands softmax = call.operands(call.layer.softmax);
  // The weights may go through float32, but must be back in the queries' dtype for the second product.
  double latest = softmax.number(2).value_or(static_cast<int>(dtype));
  bool is_precise = true;
  for (std::size_t at = call.layer.softmax + 1; at < call.layer.head; ++at) {
    is_precise = is_precise && (latest == static_cast<int>(dtype) || latest == static_cast<int>(c10::kFloat));
    latest = call.operands(at).name() == "to" ? call.operands(at).number(1).value_or(-1) : latest;
  }
  const Operands second = call.operands(call.layer.head - 1);
  const c10::DimVector order = natural_order(queries.dim());
  const std::optional<Epilogue> on_scores = for_scores(*call.layer.chain, call.arguments, sizes, call.machine);
  if (!is_precise || latest != static_cast<int>(dtype) ||
      (softmax.number(1) != -1 && softmax.number(1) != queries.dim() - 1) ||
      !is_batched_product(second, sizes, dtype) || !on_scores ||
      (dtype != c10::kFloat &&
       !Epilogue::make(*call.layer.chain, call.arguments, {sizes, dtype, order, {}}, {}, call.machine))) {
    return std::nullopt;
  }
  const c10::DimVector result_sizes = with_columns(sizes, second.tensor(1).size(-1));
  at::Tensor result = allocate(result_sizes, c10::contiguous_strides(result_sizes), dtype, c10::kCPU);
  attend({{queries}, {keys}, {second.tensor(1)}, {result}, 1, call.layer.softmax > 1 ? &*on_scores : nullptr},
         call.routines());
  return Tensors{std::move(result)};
}

std::optional<Tensors> run_multi_head_attention(const LayerCall& call) {
  const Operands operands = call.operands(0);
  const at::Tensor& input = operands.tensor(0);
  const auto heads = static_cast<std::int64_t>(operands.number(4).value_or(0));
  if (!suits_layers(input) || input.scalar_type() != c10::kFloat || input.dim() != 3 ||
      !input.is_same(operands.tensor(1)) || !input.is_same(operands.tensor(2)) || operands.number(3) != input.size(2) ||
      heads < 1 || input.size(2) % heads != 0 || !operands.is_none(9) || operands.number(10) != 0) {
    return std::nullopt;
  }
  const std::int64_t width = input.size(2);
  const auto is_projection = [&](std::size_t at, std::int64_t columns) {
    const at::Tensor& weight = operands.tensor(at);
    return weight.defined() && weight.scalar_type() == c10::kFloat &&
           weight.sizes() == c10::IntArrayRef{columns, width} && !operands.is_none(at + 1) &&
           is_vector_or_none(operands.tensor(at + 1), columns, c10::kFloat);
  };
  if (!is_projection(5, 3 * width) || !is_projection(7, width)) {
    return std::nullopt;
  }
  const at::Tensor mixed = allocate(input.sizes(), c10::contiguous_strides(input.sizes()), c10::kFloat, c10::kCPU);
  {
    const at::Tensor projected = project(input, operands.tensor(5), operands.tensor(6), call.routines());
    const auto by_heads = [&](const at::Tensor& all, std::int64_t part) {
      return all.narrow(2, part * width, width).unflatten(2, {heads, -1}).transpose(1, 2);
    };
    attend({{by_heads(projected, 0)},
            {by_heads(projected, 1).transpose(2, 3)},
            {by_heads(projected, 2)},
            {by_heads(mixed, 0)},
            static_cast<float>(1 / std::sqrt(width / heads))},
           call.routines());
  }
  return Tensors{project(mixed, operands.tensor(7), operands.tensor(8), call.routines()), at::Tensor()};
}

std::optional<Tensors> run_batched_product(const LayerCall& call) {
  const Operands operands = call.operands(0);
  if (operands.name() == "matmul" && operands.tensor(1).defined() && operands.tensor(1).dim() == 2) {
    return run_linear(call);
  }
  Heads left{operands.tensor(0)};
  if (!suits_layers(left.tensor) || !is_batched_product(operands, left.tensor.sizes(), left.tensor.scalar_type())) {
    return std::nullopt;
  }
  const Heads right{operands.tensor(1)};
  constexpr std::int64_t kSmallestProduct = 16 << 10;  // Setting one up takes as long as so many multiply-adds.
  if (left.tensor.size(-2) * right.tensor.size(-2) * right.tensor.size(-1) < kSmallestProduct ||
      right.tensor.size(-1) < kFewestColumns) {
    return std::nullopt;
  }
  at::Tensor result;
  const std::optional<Epilogue> epilogue =
      call.into_rows(with_columns(left.tensor.sizes(), right.tensor.size(-1)), right.tensor.scalar_type(), result);
  if (!epilogue) {
    return std::nullopt;
  }
  const LeftSide all = rows_of(left.tensor);
  const std::int64_t rows = all.sizes.back();
  const std::int64_t heads = c10::multiply_integers(all.sizes) / rows;
  // With fewer heads than threads, each product is shared instead.
  const std::int64_t threads =
      threads_for(static_cast<double>(result.numel()) * static_cast<double>(left.tensor.size(-1)));
  share_work(heads, heads < threads ? 1 : threads, [&](std::int64_t head) {
    multiply({all.data + left.offset_of(head), {rows}, {all.strides.back()}, all.stretches, 0, head * rows},
             {matrix_in(right.tensor, /*transposed=*/false, right.offset_of(head))}, *epilogue, call.routines());
  });
  return Tensors{std::move(result)};
}

}  // namespace cleave::layers
