// Whether one operator keeps the rows of a batch apart. Most have a sharding rule, which says so. The others here
// cannot be cut into pieces, or take the size of the batch as an argument.

#include <c10/util/accumulate.h>

#include <algorithm>
#include <set>

#include "ir/values.h"
#include "shard/rule.h"
#include "transform/pipeline/rows/trial.h"

namespace cleave::rows {
namespace {

using Names = std::set<std::string_view>;

/// The one dimension of a tensor that grows with the batch, in proportion. -1 if none grows, and nothing otherwise.
std::optional<std::int64_t> growing_dim(const at::Tensor& first, const at::Tensor& second) {
  std::int64_t found = -1;
  for (std::int64_t dim = 0; dim < std::min(first.dim(), second.dim()); ++dim) {
    if (first.size(dim) == second.size(dim)) {
      continue;
    }
    if (found >= 0 || first.size(dim) * kTrialRows[1] != second.size(dim) * kTrialRows[0]) {
      return std::nullopt;
    }
    found = dim;
  }
  return first.dim() == second.dim() ? std::optional(found) : std::nullopt;
}

std::vector<at::Tensor> tensors_in(std::span<const Twin> values, std::size_t trial) {
  std::vector<at::Tensor> tensors;
  for (const Twin& value : values) {
    for_each_tensor(value.at(trial), [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

class OperatorCheck {
 public:
  OperatorCheck(const Call& call, const BatchDims& dims)
      : call_(call), dims_(dims), name_(call.node->kind().toUnqualString()) {
    if (name_.ends_with('_') && !name_.ends_with("__")) {
      name_.remove_suffix(1);
    }
    static const Names kReadsOnlyTheFirst{"type_as", "expand_as", "view_as", "reshape_as", "to"};
    const std::size_t read = name_.starts_with("new_")            ? 0
                             : kReadsOnlyTheFirst.contains(name_) ? 1
                                                                  : call.inputs.size();
    for (const at::Tensor& tensor : tensors_in(call.inputs.first(read), 0)) {
      if (const BatchDim* place = dims.find(tensor)) {
        batched_.emplace_back(tensor, *place);
      }
    }
  }

  /// Whether the results, if they have the batch at all, get it from sizes alone. All their rows are then the same.
  [[nodiscard]] bool reads_no_rows() const { return batched_.empty(); }

  /// Where a result has the batch, given the dimension that grows. Nothing unless the rows stay apart.
  [[nodiscard]] std::optional<BatchDim> place_in(const at::Tensor& result, std::int64_t dim) const {
    static const Names kRegroups{"view", "reshape", "_unsafe_view", "flatten", "unflatten", "view_as", "reshape_as"};
    static const Names kRepeats{"expand", "expand_as", "broadcast_to", "repeat"};
    static const Names kFills{"zeros", "ones", "empty", "full", "new_zeros", "new_ones", "new_empty", "new_full"};
    static const Names kKeepsValues{"unsqueeze", "slice", "to", "alias", "detach", "contiguous", "clone"};
    const bool takes_sizes = kRegroups.contains(name_) || kRepeats.contains(name_) || kFills.contains(name_);
    const auto is_size_or_fixed = [&](const Twin& input) {
      return !counts_rows(input) || (takes_sizes && input[0].isIntList());
    };
    if (name_ == "arange") {
      return numbers_rows(result) ? std::optional(BatchDim{0, 1, true}) : std::nullopt;
    }
    if (!std::ranges::all_of(call_.inputs, is_size_or_fixed) && !is_whole_slice(result)) {
      return std::nullopt;
    }
    if (batched_.empty()) {
      return takes_sizes ? std::optional(BatchDim{dim, result.size(dim) / kTrialRows[0]}) : std::nullopt;
    }
    if (name_ == "index") {
      return looks_up_own_rows() ? std::optional(BatchDim{dim, batched_[0].second.inner}) : std::nullopt;
    }
    const auto& [input, place] = batched_.front();
    const auto is_like_the_first = [&](const auto& each) {
      return each.second.inner == batched_[0].second.inner &&
             (!each.second.is_row_number || takes_sizes || kKeepsValues.contains(name_));
    };
    if (!std::ranges::all_of(batched_, is_like_the_first)) {
      return std::nullopt;
    }
    if (kRegroups.contains(name_)) {  // The elements of one row that follow each other stay together.
      const std::int64_t together = place.inner * c10::multiply_integers(input.sizes().slice(place.dim + 1));
      const std::int64_t later = c10::multiply_integers(result.sizes().slice(dim + 1));
      const bool fits = later > 0 && together > 0 && together % later == 0 &&
                        result.size(dim) % (together / later * kTrialRows[0]) == 0;
      return fits && result.scalar_type() == input.scalar_type()
                 ? std::optional(BatchDim{dim, together / later, place.is_row_number})
                 : std::nullopt;
    }
    const bool keeps =
        kRepeats.contains(name_) || is_whole_slice(result) || works_along_other_dims() || is_kept_by_its_rule();
    return keeps ? std::optional(BatchDim{dim, place.inner, place.is_row_number}) : std::nullopt;
  }

 private:
  [[nodiscard]] const c10::IValue& argument(std::string_view name) const {
    static const c10::IValue kAbsent;
    const std::optional<int> at = call_.node->schema().argumentIndexWithName(name);
    return at ? call_.inputs[*at][0] : kAbsent;
  }

  [[nodiscard]] bool numbers_rows(const at::Tensor& result) const {
    const auto is_absent_or = [&](const char* name, std::int64_t usual) {
      const std::optional<int> at = call_.node->schema().argumentIndexWithName(name);
      return !at || (!counts_rows(call_.inputs[*at]) && call_.inputs[*at][0] == usual);
    };
    return is_absent_or("start", 0) && is_absent_or("step", 1) && result.numel() == kTrialRows[0];
  }

  /// `x[:x.size(0)]`
  [[nodiscard]] bool is_whole_slice(const at::Tensor& result) const {
    return name_ == "slice" && !batched_.empty() && result.sizes() == batched_[0].first.sizes() &&
           argument("step") == 1 && (argument("start").isNone() || argument("start") == 0) &&
           !counts_rows(call_.inputs[1]) && !counts_rows(call_.inputs[2]) &&
           c10::maybe_wrap_dim(argument("dim").toInt(), result.dim()) == batched_[0].second.dim &&
           argument("end") == result.size(batched_[0].second.dim) &&
           call_.inputs[3][1] == call_.inputs[0][1].toTensor().size(batched_[0].second.dim);
  }

  /// A lookup in a shared table, or in the rows themselves: by shared indices, or by `x[arange(rows), ...]`.
  [[nodiscard]] bool looks_up_own_rows() const {
    const BatchDim* source = dims_.find(call_.inputs[0][0]);
    const c10::ArrayRef<c10::IValue> indices = call_.inputs[1][0].toListRef();
    const auto row_numbers =
        std::ranges::count_if(batched_, [](const auto& each) { return each.second.is_row_number; });
    if (std::ranges::any_of(batched_,
                            [&](const auto& each) { return each.second.inner != batched_[0].second.inner; })) {
      return false;
    }
    if (source == nullptr) {
      return row_numbers == 0;
    }
    if (source->dim >= std::ssize(indices) || indices[source->dim].isNone()) {
      return batched_.size() == 1 && row_numbers == 0;
    }
    const BatchDim* own = dims_.find(indices[source->dim]);
    return own != nullptr && own->is_row_number && row_numbers == 1 && source->inner == 1;
  }

  [[nodiscard]] bool works_along_other_dims() const {
    static const Names kAlongNamedDims{"gather",
                                       "scatter",
                                       "scatter_add",
                                       "index_select",
                                       "roll",
                                       "flip",
                                       "diff",
                                       "cumprod",
                                       "prod",
                                       "topk",
                                       "sort",
                                       "argsort",
                                       "max",
                                       "min",
                                       "glu",
                                       "squeeze",
                                       "cosine_similarity",
                                       "repeat_interleave"};
    static const Names kOnLastDims{"tril", "triu", "pixel_shuffle", "pixel_unshuffle", "im2col"};
    const auto& [input, place] = batched_.front();
    const auto all_have_it_at = [&](std::int64_t dim) {
      return std::ranges::all_of(batched_, [&](const auto& each) { return each.second.dim == dim; });
    };
    if (name_ == "abs" || name_ == "data" || name_ == "copy" || name_ == "fill" || name_ == "zero" ||
        name_ == "set_data") {
      return std::ranges::all_of(batched_, [&](const auto& each) {
        return each.first.dim() - each.second.dim == batched_[0].first.dim() - batched_[0].second.dim;
      });
    }
    if (name_ == "lstm" || name_ == "gru" || name_ == "rnn_tanh" || name_ == "rnn_relu") {
      const auto has_it_second = [](const auto& each) { return each.second.dim == 1; };
      return argument("batch_first").isBool() && dims_.find(call_.inputs[0][0]) != nullptr &&
             place.dim == (argument("batch_first").toBool() ? 0 : 1) &&
             std::all_of(batched_.begin() + 1, batched_.end(), has_it_second) &&
             batched_.size() == 1 + tensors_in(call_.inputs.subspan(1, 1), 0).size();
    }
    if (name_ == "_native_multi_head_attention" || name_ == "_transformer_encoder_layer_fwd") {
      return all_have_it_at(0) && input.dim() == 3;
    }
    if (kOnLastDims.contains(name_)) {
      return place.dim < input.dim() - (name_.starts_with("tri") ? 2 : 3);
    }
    const c10::IValue& named = argument("dim").isNone() ? argument("dims") : argument("dim");
    const std::vector<std::int64_t> along = named.isInt()       ? std::vector{named.toInt()}
                                            : named.isIntList() ? named.toIntVector()
                                                                : std::vector<std::int64_t>();
    const auto is_other = [&](std::int64_t dim) {
      return c10::maybe_wrap_dim(dim, batched_[0].first.dim()) != batched_[0].second.dim;
    };
    // These would read a shared tensor at the row's number.
    const bool needs_all = name_ == "gather" || name_.starts_with("scatter");
    const bool are_alike =
        std::ranges::all_of(batched_, [&](const auto& each) { return each.first.dim() == batched_[0].first.dim(); });
    return kAlongNamedDims.contains(name_) && !along.empty() && std::ranges::all_of(along, is_other) &&
           all_have_it_at(place.dim) && are_alike && dims_.find(call_.inputs[0][0]) != nullptr &&
           (!needs_all || batched_.size() == tensors_in(call_.inputs, 0).size());
  }

  /// The rules want constants where a model may compute its arguments, so they get a node with the first trial's.
  [[nodiscard]] bool is_kept_by_its_rule() const {
    jit::Graph graph;
    std::unordered_map<const jit::Value*, at::Tensor> tensors;
    const auto input_for = [&](const c10::IValue& value) {
      return const_cast<jit::Value*>(
          tensors.emplace(graph.addInput(), value.toTensor()).first->first);  // NOLINT(*-const-cast)
    };
    std::vector<jit::Value*> inputs;
    for (const Twin& input : call_.inputs) {
      if (input[0].isTensorList()) {
        inputs.push_back(
            graph.insertNode(graph.createList(c10::TensorType::get(), c10::fmap(input[0].toListRef(), input_for)))
                ->output());
      } else {
        inputs.push_back(input[0].isTensor() ? input_for(input[0]) : graph.insertConstant(input[0]));
      }
    }
    jit::Node* const node = graph.insertNode(graph.create(call_.node->kind(), inputs, call_.outputs.size()));
    for (std::size_t at = 0; at < call_.outputs.size(); ++at) {
      node->output(at)->setType(c10::unshapedType(call_.node->output(at)->type()));
    }
    if (call_.outputs.size() == 1 && call_.outputs[0][0].isTensorList()) {
      graph.insertNode(graph.createListUnpack(node->output(), call_.outputs[0][0].toListRef().size()));
    }
    const std::optional<shard::Rule> rule = shard::rule_of(
        node, {[&](jit::Value* value) { return std::optional(shard::shape_of(tensors.at(value).sizes())); },
               [](jit::Value* /*value*/) { return std::optional<shard::Size>(); }});
    if (!rule || !rule->applies.is(1)) {
      return false;
    }
    std::set<int> factors;
    for (const shard::Rule::Operand& operand : rule->operands) {
      const at::Tensor& tensor = tensors.at(operand.slot.value(node));
      if (std::ranges::any_of(batched_, [&](const auto& each) { return each.first.is_same(tensor); })) {
        factors.insert(operand.factors.at(dims_.find(tensor)->dim));
      }
    }
    if (factors.size() != 1 || factors.contains(shard::kWhole)) {
      return false;
    }
    const shard::Factor& factor = rule->factors.at(*factors.begin());
    return factor.kind == shard::Factor::Kind::kKept && !factor.window && !factor.is_ordered && !factor.grouped;
  }

  const Call& call_;
  const BatchDims& dims_;
  std::string_view name_;
  std::vector<std::pair<at::Tensor, BatchDim>>
      batched_;  ///< The inputs whose elements it reads, and that have the batch.
};

}  // namespace

bool carry_rows(const Call& call, BatchDims& dims) {
  const OperatorCheck check(call, dims);
  // `set_data` has no result, and changes its first argument.
  const std::span<const Twin> made = call.node->kind() == aten::set_data ? call.inputs.first(1) : call.outputs;
  const std::vector<at::Tensor> first = tensors_in(made, 0);
  const std::vector<at::Tensor> second = tensors_in(made, 1);
  if (first.size() != second.size()) {
    return false;
  }
  std::vector<std::pair<at::Tensor, BatchDim>> places;
  for (std::size_t at = 0; at < first.size(); ++at) {
    const std::optional<std::int64_t> dim = growing_dim(first[at], second[at]);
    if (dim == -1 && check.reads_no_rows() && std::ranges::none_of(call.inputs, counts_rows)) {
      continue;
    }
    const std::optional<BatchDim> place = dim && *dim >= 0 ? check.place_in(first[at], *dim) : std::nullopt;
    if (!place) {
      return false;
    }
    places.emplace_back(first[at], *place);
  }
  for (const auto& [tensor, place] : places) {
    dims.set(tensor, place);
  }
  return true;
}

}  // namespace cleave::rows
