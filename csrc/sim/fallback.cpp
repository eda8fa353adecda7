#include <ATen/CPUGeneratorImpl.h>
#include <ATen/NestedTensorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "sim/allocator.h"
#include "sim/backend.h"

namespace cleave::sim {
namespace {

bool is_sim(c10::Device device) {
  return device.type() == c10::kPrivateUse1;
}

void copy_layout(const at::Tensor& from, const at::Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

const at::native::NestedTensorImpl& nested_impl(const at::Tensor& nested) {
  return *at::native::get_nested_tensor_impl(nested);
}

/// All the elements of a nested tensor, as a flat one.
at::Tensor buffer_of(const at::Tensor& nested) {
  return nested_impl(nested).get_unsafe_storage_as_tensor();
}

at::Tensor nested_like(const at::Tensor& buffer, const at::Tensor& like) {
  const at::native::NestedTensorImpl& layout = nested_impl(like);
  return at::detail::make_tensor<at::native::NestedTensorImpl>(
      buffer, layout.get_nested_sizes(), layout.get_nested_strides(), layout.get_storage_offsets());
}

/// A tensor over `storage` with the layout of `like`. Given a `base`, it is an inference tensor only if `base` is.
at::Tensor view_of(c10::Storage storage, const at::Tensor& like, const at::Tensor& base = {}) {
  using c10::TensorImpl;
  if (like.is_nested()) {
    return nested_like(view_of(std::move(storage), buffer_of(like)), like);
  }
  const c10::DispatchKeySet keys(is_sim(storage.device()) ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU);
  at::Tensor result = base.defined() ? at::detail::make_tensor<TensorImpl>(TensorImpl::VIEW, std::move(storage),
                                                                           base.key_set(), like.dtype())
                                     : at::detail::make_tensor<TensorImpl>(std::move(storage), keys, like.dtype());
  copy_layout(like, result);
  result._set_conj(like.is_conj());
  result._set_neg(like.is_neg());
  return result;
}

/// Replaces each tensor in a value, also inside a list.
template <class Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? c10::IValue(function(value.toTensor())) : value;
  }
  if (!value.isList() || std::ranges::none_of(value.toListRef(), &c10::IValue::isTensor)) {
    return value;
  }
  c10::impl::GenericList result(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) {
    result.push_back(item.isTensor() && item.toTensor().defined() ? c10::IValue(function(item.toTensor())) : item);
  }
  return result;
}

/// Whether CUDA kernels accept this argument as a host tensor beside device tensors, as they do indices and scalars.
bool may_stay_on_host(const c10::OperatorHandle& op, const c10::Argument& argument, const at::Tensor& tensor) {
  const std::string_view name = argument.name();
  if (name == "indices" && argument.type()->kind() == c10::TypeKind::ListType) {
    return true;
  }
  const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
  const bool takes_scalars = op.hasTag(at::Tag::pointwise) || name == "other" || name == "value" || name == "values";
  return name == "batch_sizes" || (tensor.dim() == 0 && takes_scalars && !written);
}

/// The device's generator, advanced by one draw: as on CUDA, its numbers differ from the host's under the same seed.
at::Generator next_draw(c10::DeviceIndex device) {
  at::Generator own = generator(device);
  const std::scoped_lock lock(own.mutex());
  own.get<at::CPUGeneratorImpl>()->random64();
  return own;
}

/// Presents one call's simulated tensors to a CPU kernel as host tensors over the same memory, and maps results back.
class HostView {
 public:
  explicit HostView(const c10::OperatorHandle& op) : op_(op), copies_(op.operator_name().name == "aten::copy_") {}

  c10::IValue to_host(const c10::Argument& argument, const c10::IValue& value) {
    if (value.isDevice() && is_sim(value.toDevice())) {
      note(value.toDevice().has_index() ? value.toDevice() : c10::Device(c10::kPrivateUse1, current_device()));
      return c10::Device(c10::kCPU);
    }
    if (value.isStorage()) {
      note(value.toStorage().device());
      return is_sim(value.toStorage().device()) ? host_storage(value.toStorage()) : value;
    }
    return map_tensors(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_cpu() || !may_stay_on_host(op_, argument, tensor)) {
        note(tensor.device());
      }
      return is_sim(tensor.device()) ? host_tensor(tensor) : tensor;
    });
  }

  [[nodiscard]] c10::DeviceIndex device() const { return device_ ? device_->index() : current_device(); }

  /// Carries over what the kernel did to its arguments beyond writing their elements: growing, reshaping, rebinding.
  void write_back() {
    for (const Shadow& shadow : storages_) {
      if (shadow.host.data() != shadow.sim.data()) {
        shadow.sim.set_data_ptr_noswap(take_over(shadow.host, shadow.sim.device().index()));
        shadow.sim.set_nbytes(shadow.host.nbytes());
      }
    }
    for (const auto& [sim, host] : tensors_) {
      if (sim.is_nested()) {
        continue;
      }
      if (const c10::Storage storage = sim_storage(host.storage()); !storage.is_alias_of(sim.storage())) {
        sim.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      }
      if (sim.sizes() != host.sizes() || sim.strides() != host.strides() ||
          sim.storage_offset() != host.storage_offset()) {
        copy_layout(host, sim);
      }
    }
  }

  c10::IValue to_sim(const c10::IValue& value) {
    return map_tensors(value, [&](const at::Tensor& host) {
      const auto found = std::ranges::find_if(tensors_, [&](const auto& pair) { return pair.second.is_same(host); });
      if (found != tensors_.end()) {
        return found->first;
      }
      const auto base = std::ranges::find_if(tensors_, [&](const auto& pair) { return pair.second.is_alias_of(host); });
      return copies_ ? host
                     : view_of(sim_storage(host.storage()), host, base == tensors_.end() ? at::Tensor() : base->first);
    });
  }

 private:
  struct Shadow {
    c10::Storage sim;
    c10::Storage host;
  };

  void note(c10::Device device) {
    TORCH_CHECK(copies_ || !device_ || *device_ == device,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                device_.value_or(device), " and ", device, ", in ", op_.operator_name());
    device_ = device;
  }

  c10::Storage host_storage(const c10::Storage& sim) {
    const auto found = std::ranges::find_if(storages_, [&](const Shadow& each) { return each.sim.is_alias_of(sim); });
    if (found != storages_.end()) {
      return found->host;
    }
    c10::Storage host(c10::Storage::use_byte_size_t(), sim.nbytes(), c10::DataPtr(sim.mutable_data(), c10::kCPU),
                      c10::GetCPUAllocator(), sim.resizable());
    storages_.push_back({sim, host});
    return host;
  }

  at::Tensor host_tensor(const at::Tensor& sim) {
    const auto found = std::ranges::find_if(tensors_, [&](const auto& pair) { return pair.first.is_same(sim); });
    return found != tensors_.end() ? found->second
                                   : tensors_.emplace_back(sim, view_of(host_storage(sim.storage()), sim)).second;
  }

  c10::Storage sim_storage(const c10::Storage& host) {
    const auto found = std::ranges::find_if(storages_, [&](const Shadow& each) { return each.host.is_alias_of(host); });
    if (found != storages_.end()) {
      return found->sim;
    }
    c10::Storage sim(c10::Storage::use_byte_size_t(), host.nbytes(), take_over(host, device()), allocator(), true);
    storages_.push_back({sim, host});
    return sim;
  }

  /// Moves ownership of memory that the CPU kernel allocated to a simulated device.
  static c10::DataPtr take_over(const c10::Storage& host, c10::DeviceIndex device) {
    return adopt(host.set_data_ptr(c10::DataPtr(host.mutable_data(), c10::kCPU)), host.nbytes(), device);
  }

  const c10::OperatorHandle& op_;
  bool copies_;
  std::optional<c10::Device> device_;
  std::vector<Shadow> storages_;
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;
};

}  // namespace

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  const std::size_t first = stack->size() - arguments.size();
  HostView view(op);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    (*stack)[first + i] = view.to_host(arguments[i], (*stack)[first + i]);
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].name() == "generator" && (*stack)[first + i].isNone()) {
      (*stack)[first + i] = next_draw(view.device());
    }
  }
  {
    const at::NoGradGuard no_grad;  // Autograd has seen this call already, with the device's tensors.
    op.callBoxed(stack);
  }
  view.write_back();
  for (std::size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = view.to_sim((*stack)[i]);
  }
}

at::Tensor copy_nested(const at::Tensor& nested, std::optional<at::ScalarType> dtype,
                       std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                       std::optional<bool> /*pinned*/, bool /*non_blocking*/,
                       std::optional<at::MemoryFormat> /*format*/) {
  return nested_like(buffer_of(nested).to(device.value_or(nested.device()), dtype.value_or(nested.scalar_type()), false,
                                          /*copy=*/true),
                     nested);
}

void run_with_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  const std::size_t first = stack->size() - arguments.size();
  bool needs_gradient = false;
  for (std::size_t i = first; i < stack->size(); ++i) {
    map_tensors((*stack)[i], [&](const at::Tensor& tensor) {
      needs_gradient = needs_gradient || tensor.requires_grad();
      return tensor;
    });
  }
  if (!needs_gradient || !at::GradMode::is_enabled()) {
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    return;
  }
  HostView view(op);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    view.to_host(arguments[i], (*stack)[first + i]);  // Only to find the device, and refuse a second one.
    (*stack)[first + i] = map_tensors((*stack)[first + i], [](const at::Tensor& tensor) { return tensor.cpu(); });
  }
  op.callBoxed(stack);
  for (std::size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& tensor) {
      return tensor.to(c10::Device(c10::kPrivateUse1, view.device()));
    });
  }
}

}  // namespace cleave::sim
