#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <optional>
#include <vector>

namespace cleave::sim {

inline bool is_sim(c10::Device device) {
  return device.type() == c10::kPrivateUse1;
}

/// All the elements of a nested tensor, as a flat one.
at::Tensor buffer_of(const at::Tensor& nested);
at::Tensor nested_like(const at::Tensor& buffer, const at::Tensor& like);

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

/// Presents one call's simulated tensors to a CPU kernel as host tensors over the same memory, and maps results back.
class HostView {
 public:
  /// With `is_blank`, the host tensors have the same layouts over zeros instead.
  explicit HostView(bool is_blank = false) : is_blank_(is_blank) {}

  /// Converts a call's arguments. Like a CUDA kernel, it refuses tensors from two devices.
  torch::jit::Stack to_host(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
  /// Any other tensor is returned as it is.
  at::Tensor to_host(const at::Tensor& tensor);

  /// The device of the call.
  [[nodiscard]] c10::DeviceIndex device() const;

  /// Carries over what the kernel did to its arguments beyond writing their elements: growing, reshaping, rebinding.
  void write_back();
  /// Whether the kernel did any of that.
  [[nodiscard]] bool has_reshaped() const;

  c10::IValue to_sim(const c10::IValue& value);

  /// The storages that queued work on these tensors must keep alive.
  [[nodiscard]] std::vector<c10::Storage> storages_to_keep() const;

 private:
  struct Shadow {
    c10::Storage sim;
    c10::Storage host;
  };

  c10::IValue convert(const c10::OperatorHandle& op, const c10::Argument& argument, const c10::IValue& value);
  void note(const c10::OperatorHandle& op, c10::Device device);
  c10::Storage host_storage(const c10::Storage& sim);
  c10::Storage sim_storage(const c10::Storage& host);

  bool is_blank_;
  std::optional<c10::Device> device_;
  std::vector<Shadow> storages_;
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;  ///< Each simulated tensor with its host form.
};

}  // namespace cleave::sim
