#include "kernels/derived.h"

#include <ATen/core/grad_mode.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <mutex>

#include "ir/values.h"
#include "ir/write_watch.h"
#include "kernels/arena.h"

namespace cleave {
namespace {

/// A weight as it was when something was derived from it.
struct Stamp {
  std::shared_ptr<WriteWatch> watch;
  c10::DimVector sizes;
  c10::DimVector strides;
  std::int64_t offset;
  c10::ScalarType dtype;
  std::optional<std::uint64_t> generation;  ///< Nothing if what was derived is a view, which follows each write.

  [[nodiscard]] bool is_of(const at::Tensor& weight) const {
    return watch->is_of(weight) && weight.sizes() == sizes && weight.strides() == strides &&
           weight.storage_offset() == offset && weight.scalar_type() == dtype;
  }
};

struct Derived {
  DerivedKey key;
  std::vector<Stamp> stamps;
  c10::ScalarType default_dtype;
  std::shared_ptr<const Tensors> value{};  ///< Null while the weights change from each call to the next.
  bool has_served_again = false;
};

/// All that was derived from one weight. It hangs on the weight's TensorImpl, and so is freed with the model.
struct DerivedValues final : c10::BackendMeta {
  /// An alias, as in a `state_dict`, does not keep the values alive.
  [[nodiscard]] c10::intrusive_ptr<c10::BackendMeta> clone(
      const c10::intrusive_ptr<c10::BackendMeta>& /*self*/) const override {
    return {};
  }

  /// The model is probably being freed, and its calls' memory should go with it.
  ~DerivedValues() override { release_idle_pages(); }

  std::mutex mutex;
  std::vector<Derived> all;
};

/// Null if another library has hung something of its own on the weight.
DerivedValues* values_on(const at::Tensor& weight) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  c10::TensorImpl& tensor = *weight.unsafeGetTensorImpl();
  if (tensor.get_backend_meta() == nullptr) {
    tensor.set_backend_meta(c10::make_intrusive<DerivedValues>());
  }
  return dynamic_cast<DerivedValues*>(tensor.get_backend_meta());
}

std::vector<Stamp> stamps_of(std::span<const at::Tensor> weights) {
  std::vector<Stamp> stamps;
  for (const at::Tensor& weight : weights) {
    const std::shared_ptr<WriteWatch> watch = WriteWatch::of(weight.storage());
    stamps.push_back({watch, c10::DimVector(weight.sizes()), c10::DimVector(weight.strides()), weight.storage_offset(),
                      weight.scalar_type(), watch->generation(weight)});
  }
  return stamps;
}

bool is_current(const Stamp& stamp, const at::Tensor& weight) {
  return !stamp.generation || stamp.generation == stamp.watch->generation(weight);
}

bool are_views_of(const Tensors& values, std::span<const at::Tensor> weights) {
  return weights.size() == 1 &&
         std::ranges::all_of(values, [&](const at::Tensor& each) { return each.is_alias_of(weights.front()); });
}

}  // namespace

std::shared_ptr<const Tensors> derived_from(std::span<const at::Tensor> weights, DerivedKey key,
                                            c10::function_ref<Tensors()> make) {
  const bool are_on_host =
      std::ranges::all_of(weights, [](const at::Tensor& each) { return each.is_cpu() && is_plain(each); });
  DerivedValues* const values = are_on_host ? values_on(weights.front()) : nullptr;
  if (values == nullptr) {
    return nullptr;
  }
  const std::scoped_lock lock(values->mutex);
  const c10::ScalarType default_dtype = c10::get_default_dtype_as_scalartype();
  const auto known = std::ranges::find_if(values->all, [&](const Derived& each) {
    return each.key == key && std::ranges::equal(each.stamps, weights, &Stamp::is_of);
  });
  bool is_unsteady = false;
  std::vector<Stamp> outdated;  // They keep the watches alive, which know how often their weights change.
  if (known != values->all.end()) {
    const bool is_unchanged =
        known->default_dtype == default_dtype && std::ranges::equal(known->stamps, weights, is_current);
    if (is_unchanged && known->value) {
      known->has_served_again = true;
      return known->value;
    }
    is_unsteady = !is_unchanged && !known->has_served_again;
    outdated = std::move(known->stamps);
    values->all.erase(known);
  }
  std::erase_if(values->all, [&](const Derived& each) {
    return !each.stamps.front().is_of(weights.front()) ||
           std::ranges::any_of(each.stamps, [](const Stamp& stamp) { return stamp.watch->has_lost_its_storage(); });
  });

  Derived derived{key, stamps_of(weights), default_dtype};
  if (!is_unsteady) {
    const c10::InferenceMode lasting(false);  // The value outlives this call's mode.
    const at::NoGradGuard no_gradients;
    derived.value = std::make_shared<Tensors>(make());
    if (are_views_of(*derived.value, weights)) {
      derived.stamps.front().generation.reset();
    }
  }
  values->all.push_back(derived);
  return derived.value;
}

}  // namespace cleave
