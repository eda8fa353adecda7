#include "sim/host_view.h"

#include <ATen/NestedTensorImpl.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <string_view>

#include "sim/allocator.h"

namespace cleave::sim {
namespace {

void copy_layout(const at::Tensor& from, const at::Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

const at::native::NestedTensorImpl& nested_impl(const at::Tensor& nested) {
  return *at::native::get_nested_tensor_impl(nested);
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

/// Moves ownership of memory that the CPU kernel allocated to a simulated device.
c10::DataPtr take_over(const c10::Storage& host, c10::DeviceIndex device) {
  return adopt(host.set_data_ptr(c10::DataPtr(host.mutable_data(), c10::kCPU)), host.nbytes(), device);
}

bool has_same_layout(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() && a.storage_offset() == b.storage_offset();
}

}  // namespace

at::Tensor buffer_of(const at::Tensor& nested) {
  return nested_impl(nested).get_unsafe_storage_as_tensor();
}

at::Tensor nested_like(const at::Tensor& buffer, const at::Tensor& like) {
  const at::native::NestedTensorImpl& layout = nested_impl(like);
  return at::detail::make_tensor<at::native::NestedTensorImpl>(
      buffer, layout.get_nested_sizes(), layout.get_nested_strides(), layout.get_storage_offsets());
}

torch::jit::Stack HostView::to_host(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  torch::jit::Stack stack;
  stack.reserve(arguments.size());
  for (const c10::IValue& argument : arguments) {
    stack.push_back(convert(op, op.schema().arguments()[stack.size()], argument));
  }
  return stack;
}

c10::IValue HostView::convert(const c10::OperatorHandle& op, const c10::Argument& argument, const c10::IValue& value) {
  if (value.isDevice() && is_sim(value.toDevice())) {
    note(op, value.toDevice().has_index() ? value.toDevice() : c10::Device(c10::kPrivateUse1, current_device()));
    return c10::Device(c10::kCPU);
  }
  if (value.isStorage()) {
    note(op, value.toStorage().device());
    return is_sim(value.toStorage().device()) ? host_storage(value.toStorage()) : value;
  }
  return map_tensors(value, [&](const at::Tensor& tensor) {
    if (!tensor.is_cpu() || !may_stay_on_host(op, argument, tensor)) {
      note(op, tensor.device());
    }
    return to_host(tensor);
  });
}

at::Tensor HostView::to_host(const at::Tensor& tensor) {
  if (!is_sim(tensor.device())) {
    return tensor;
  }
  const auto found = std::ranges::find_if(tensors_, [&](const auto& pair) { return pair.first.is_same(tensor); });
  return found != tensors_.end()
             ? found->second
             : tensors_.emplace_back(tensor, view_of(host_storage(tensor.storage()), tensor)).second;
}

c10::DeviceIndex HostView::device() const {
  return device_ && is_sim(*device_) ? device_->index() : current_device();
}

void HostView::write_back() {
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
    if (!has_same_layout(sim, host)) {
      copy_layout(host, sim);
    }
  }
}

bool HostView::has_reshaped() const {
  return std::ranges::any_of(storages_, [](const Shadow& each) { return each.sim.nbytes() != each.host.nbytes(); }) ||
         std::ranges::any_of(tensors_, [](const auto& pair) { return !has_same_layout(pair.first, pair.second); });
}

c10::IValue HostView::to_sim(const c10::IValue& value) {
  return map_tensors(value, [&](const at::Tensor& host) {
    const auto found = std::ranges::find_if(tensors_, [&](const auto& pair) { return pair.second.is_same(host); });
    if (found != tensors_.end()) {
      return found->first;
    }
    const auto base = std::ranges::find_if(tensors_, [&](const auto& pair) { return pair.second.is_alias_of(host); });
    return view_of(sim_storage(host.storage()), host, base == tensors_.end() ? at::Tensor() : base->first);
  });
}

std::vector<c10::Storage> HostView::storages_to_keep() const {
  std::vector<c10::Storage> kept;
  for (const Shadow& shadow : storages_) {
    if (!is_in_a_segment(shadow.sim.data_ptr())) {
      kept.push_back(shadow.sim);
    }
  }
  return kept;
}

void HostView::note(const c10::OperatorHandle& op, c10::Device device) {
  TORCH_CHECK(!device_ || *device_ == device,
              "Expected all tensors to be on the same device, but found at least two devices, ",
              device_.value_or(device), " and ", device, ", in ", op.operator_name());
  device_ = device;
}

c10::Storage HostView::host_storage(const c10::Storage& sim) {
  const auto found = std::ranges::find_if(storages_, [&](const Shadow& each) { return each.sim.is_alias_of(sim); });
  if (found != storages_.end()) {
    return found->host;
  }
  c10::DataPtr data =
      is_blank_ ? c10::GetCPUAllocator()->allocate(sim.nbytes()) : c10::DataPtr(sim.mutable_data(), c10::kCPU);
  if (is_blank_ && sim.nbytes() > 0) {
    std::memset(data.get(), 0, sim.nbytes());
  }
  c10::Storage host(c10::Storage::use_byte_size_t(), sim.nbytes(), std::move(data), c10::GetCPUAllocator(),
                    sim.resizable());
  storages_.push_back({sim, host});
  return host;
}

c10::Storage HostView::sim_storage(const c10::Storage& host) {
  const auto found = std::ranges::find_if(storages_, [&](const Shadow& each) { return each.host.is_alias_of(host); });
  if (found != storages_.end()) {
    return found->sim;
  }
  c10::Storage sim(c10::Storage::use_byte_size_t(), host.nbytes(), take_over(host, device()), allocator(), true);
  storages_.push_back({sim, host});
  return sim;
}

}  // namespace cleave::sim
