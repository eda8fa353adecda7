#include "frontend/sizing/trial.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "ir/values.h"

namespace cleave {
namespace {

using torch::jit::Stack;

/// Sizes up to this stay as they are. So do all the numbers that name a dimension.
constexpr std::int64_t kLargestKept = 8;
constexpr Bytes kMostBytesTried = 64 << 20;

class AllocationLog final : public c10::MemoryReportingInfoBase {
 public:
  void reportMemoryUsage(void* address, std::int64_t bytes, std::size_t /*allocated*/, std::size_t /*reserved*/,
                         c10::Device /*device*/) override {
    const std::scoped_lock lock(mutex);
    events.push_back({address, bytes});
  }
  [[nodiscard]] bool memoryProfilingEnabled() const override { return true; }

  std::mutex mutex;
  std::vector<Trial::Event> events;
};

class Silence final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& /*warning*/) override {}
};

bool is_worth_trying(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const bool makes_a_view = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
  const auto has_tag = [&](at::Tag tag) { return op.hasTag(tag); };
  return schema.name().starts_with("aten::") && op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !makes_a_view &&
         !schema.returns().empty() && is_tensor(schema.returns()[0].type()) && schema.name() != "aten::fill_" &&
         std::ranges::none_of(std::array{at::Tag::pointwise, at::Tag::inplace_view, at::Tag::nondeterministic_seeded,
                                         at::Tag::dynamic_output_shape, at::Tag::data_dependent_output},
                              has_tag);
}

/// Private kernels trust their callers, and may read out of bounds if shrinking breaks a relation between two sizes.
bool checks_its_arguments(std::string_view name) {
  name.remove_prefix(name.find("::") + 2);
  if (name.find("backward") != std::string_view::npos) {
    return false;
  }
  const auto starts_with = [&](std::string_view prefix) { return name.starts_with(prefix); };
  return std::ranges::none_of(std::array{"_", "native_", "mkldnn_", "slow_", "thnn_"}, starts_with) ||
         std::ranges::any_of(
             std::array{"_fft_", "_linalg_", "_upsample_", "_adaptive_", "_cdist_", "_pdist_", "_weight_norm_"},
             starts_with);
}

bool holds_sizes(const c10::TypePtr& type) {
  const c10::TypeKind kind = type->kind();
  return kind == c10::TypeKind::IntType || kind == c10::TypeKind::SymIntType ||
         ((kind == c10::TypeKind::ListType || kind == c10::TypeKind::OptionalType) &&
          holds_sizes(type->containedType(0)));
}

/// The arguments with each size passed through `resize`, in tensors and in numbers alike. `make` builds the tensors.
template <class Resize, class Make>
Stack with_sizes(const c10::FunctionSchema& schema, const Stack& arguments, const Resize& resize, const Make& make) {
  DeepCopy copy([&](const at::Tensor& tensor) { return make(tensor, c10::fmap(tensor.sizes(), resize)); });
  Stack result;
  for (const c10::IValue& argument : arguments) {
    const bool is_sizes = holds_sizes(schema.arguments()[result.size()].real_type());
    if (is_sizes && argument.isInt()) {
      result.emplace_back(resize(argument.toInt()));
    } else if (is_sizes && argument.isIntList()) {
      result.emplace_back(c10::fmap(argument.toIntVector(), resize));
    } else {
      result.push_back(argument.isDevice() ? c10::IValue(c10::Device(c10::kCPU)) : copy(argument));
    }
  }
  return result;
}

/// Strides for `sizes` in the order of the model's, with a gap or a zero wherever it has one.
std::vector<std::int64_t> strides_like(const at::Tensor& model, c10::IntArrayRef sizes) {
  std::vector<std::int64_t> order(sizes.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {},
                           [&](std::int64_t axis) { return std::pair(model.stride(axis), model.size(axis) > 1); });
  std::vector<std::int64_t> strides(sizes.size());
  std::int64_t dense = 1;  // The stride that would leave no gap in the model.
  std::int64_t next = 1;
  for (const std::int64_t axis : order) {
    if (model.size(axis) <= 1) {
      strides[axis] = next;
    } else if (model.stride(axis) > 0) {
      strides[axis] = model.stride(axis) == dense ? next : next + 1;
      next = strides[axis] * sizes[axis];
      dense = model.stride(axis) * model.size(axis);
    }
  }
  return strides;
}

at::Tensor blank_like(const at::Tensor& model, c10::IntArrayRef sizes) {
  if (!model.is_meta() && model.dim() == 0) {
    return model.detach().clone();
  }
  const std::vector<std::int64_t> strides = strides_like(model, sizes);
  const auto elements = static_cast<std::int64_t>(at::detail::computeStorageNbytes(sizes, strides, 1));
  TORCH_CHECK(elements * model.element_size() <= kMostBytesTried, "too large to try");
  const at::Tensor blank = at::zeros({elements}, model.scalar_type()).as_strided(sizes, strides);
  blank._set_conj(model.is_conj());
  return blank;
}

}  // namespace

std::optional<Trial> Trial::run(const c10::OperatorHandle& op, const Stack& arguments) {
  if (!is_worth_trying(op)) {
    return std::nullopt;
  }
  std::map<std::int64_t, std::int64_t> shrunk;
  bool has_tensors = false;
  const auto note = [&](std::int64_t size) { return size > kLargestKept ? shrunk[size] = size : size; };
  with_sizes(op.schema(), arguments, note, [&](const at::Tensor& tensor, c10::IntArrayRef /*sizes*/) {
    has_tensors = true;
    return tensor;
  });
  if (!has_tensors) {
    return std::nullopt;
  }
  const bool is_small = shrunk.empty() || shrunk.rbegin()->first <= 8 * kLargestKept;
  std::int64_t next = kLargestKept;
  for (auto& [size, small] : shrunk) {  // Equal sizes stay equal, and unequal ones keep their order.
    small = ++next;
  }
  const auto attempt = [&](bool shrinks) -> std::optional<Trial> {
    Trial trial;
    const auto log = std::make_shared<AllocationLog>();
    Silence silence;
    const c10::WarningUtils::WarningHandlerGuard silent(&silence);
    const at::DisableRecordFunctionGuard unrecorded;  // A profiler's callbacks would take the log for their own state.
    try {
      const auto resize = [&](std::int64_t size) { return shrinks && size > kLargestKept ? shrunk.at(size) : size; };
      trial.results_ = with_sizes(op.schema(), arguments, resize, [&](const at::Tensor& real, c10::IntArrayRef sizes) {
        return trial.arguments_.emplace_back(Pair{blank_like(real, sizes), real}).small;
      });
      const c10::DebugInfoGuard logging(c10::DebugInfoKind::PROFILER_STATE, log);
      op.callBoxed(trial.results_);
    } catch (const std::exception&) {
      return std::nullopt;
    }
    trial.events_ = std::move(log->events);
    return trial;
  };
  std::optional<Trial> trial = checks_its_arguments(op.schema().name()) ? attempt(/*shrinks=*/true) : std::nullopt;
  return trial || !is_small ? trial : attempt(/*shrinks=*/false);
}

std::vector<Trial::Pair> Trial::pair_results(const Stack& results) const {
  std::vector<Pair> pairs;
  for (std::size_t at = 0; at < results.size(); ++at) {
    if (results[at].isTensor() && is_plain(results[at].toTensor()) && results_[at].isTensor() &&
        is_plain(results_[at].toTensor())) {
      pairs.push_back({results_[at].toTensor(), results[at].toTensor()});
    }
  }
  return pairs;
}

std::optional<Bytes> Trial::scaled(Bytes bytes, const std::vector<Pair>& results) const {
  std::optional<Bytes> real;
  for (const std::vector<Pair>* pairs : {&arguments_, &results}) {
    for (const Pair& pair : *pairs) {
      const std::int64_t elements = pair.small.numel();
      const Bytes each = elements == 0 || bytes % elements != 0 ? 0 : bytes / elements;
      // A temporary may hold the tensor's elements, or those as floats, as complex numbers or as indices.
      if (each > 0 && (each == pair.small.element_size() || each == 2 * pair.small.element_size() || each == 8)) {
        real = std::max(real.value_or(0), each * pair.real.numel());
      }
    }
  }
  return real;
}

void Trial::correct(Stack& results) const {
  const std::vector<Pair> pairs = pair_results(results);
  for (const auto& [small, real] : pairs) {
    const auto is_flat = [](std::int64_t size) { return size <= 1; };
    const bool has_same_form = std::ranges::equal(small.sizes(), real.sizes(), {}, is_flat, is_flat);
    const bool was_given =
        std::ranges::any_of(arguments_, [&](const Pair& each) { return each.real.is_alias_of(real); });
    if (!real.is_meta() || !has_same_form || !small.is_non_overlapping_and_dense() || real.storage_offset() != 0 ||
        (was_given &&
         (!real.is_non_overlapping_and_dense() || std::cmp_not_equal(dense_bytes(real), real.storage().nbytes())))) {
      continue;
    }
    if (real.numel() > 0) {
      real.unsafeGetTensorImpl()->set_sizes_and_strides(real.sizes().vec(), strides_like(small, real.sizes()));
    }
    const auto storage = static_cast<Bytes>(small.storage().nbytes());
    Bytes bytes = dense_bytes(real);
    if (storage > dense_bytes(small)) {  // The kernel has shrunk a larger tensor, which keeps its storage.
      double growth = 1;
      for (const Pair& pair : arguments_) {
        growth = std::max(growth, static_cast<double>(pair.real.numel()) /
                                      static_cast<double>(std::max<std::int64_t>(pair.small.numel(), 1)));
      }
      bytes =
          std::max(bytes, scaled(storage, pairs).value_or(static_cast<Bytes>(growth * static_cast<double>(storage))));
    }
    if (std::cmp_greater(bytes, real.storage().nbytes())) {
      real.storage().set_nbytes(bytes);
    }
  }
}

Bytes Trial::temporaries(const Stack& results) const {
  const std::vector<Pair> pairs = pair_results(results);
  std::vector<Bytes> changes(events_.size());
  std::map<const void*, std::size_t> open;
  for (std::size_t at = 0; at < events_.size(); ++at) {
    if (events_[at].bytes > 0) {
      open[events_[at].address] = at;
    } else if (const auto start = open.extract(events_[at].address)) {  // What is never released is a result.
      changes[start.mapped()] = scaled(-events_[at].bytes, pairs).value_or(0);
      changes[at] = -changes[start.mapped()];
    }
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes.empty() ? 0 : std::ranges::max(changes);
}

}  // namespace cleave
