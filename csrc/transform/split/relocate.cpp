#include "transform/split/relocate.h"

#include "support/fail.h"
#include "support/interrupt.h"
#include "transform/stream/file_weights.h"

namespace cleave {
namespace {

/// The pickler takes a storage's location from the tensor, and its bytes from the storage.
class LabelledTensor final : public c10::TensorImpl {
 public:
  LabelledTensor(const at::Tensor& host, c10::Device label)
      : TensorImpl(c10::Storage(host.storage()), host.key_set(), host.dtype()) {
    set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    device_opt_ = label;
  }
};

}  // namespace

Relocator::Relocator(Relocation how, bool spares_pages)
    : how_(how), mover_([this](const at::Tensor& bytes) { return move(bytes); }) {
  if (spares_pages) {
    ranges_.emplace();
  }
}

at::Tensor Relocator::move(const at::Tensor& bytes) {
  if (how_ == Relocation::kLabel) {
    return bytes.cpu();
  }
  if (how_ == Relocation::kShare && target_.is_cpu() && file_range_of(bytes) != nullptr) {
    return bytes;
  }
  if (const std::optional<at::Tensor> mapped = ranges_ ? map_again(bytes, *ranges_) : std::nullopt) {
    return in_file_ ? *mapped : mapped->to(target_, at::kByte, /*non_blocking=*/false, /*copy=*/true);
  }
  without_file_ += in_file_ ? bytes.numel() : 0;
  return bytes.to(target_, at::kByte, /*non_blocking=*/false, /*copy=*/how_ == Relocation::kCopy);
}

at::Tensor Relocator::operator()(const at::Tensor& tensor, c10::Device device, bool in_file) {
  check_interrupt();
  if (how_ == Relocation::kLabel || !device.is_meta()) {
    require_data(tensor);
  }
  if (!is_plain(tensor)) {
    return how_ == Relocation::kLabel ? tensor : tensor.detach().clone().set_requires_grad(tensor.requires_grad());
  }
  target_ = device;
  in_file_ = in_file;
  const at::Tensor moved = mover_(tensor);
  const at::Tensor result = how_ == Relocation::kLabel ? claim_device(moved, label_of(device)) : moved;
  return result.set_requires_grad(tensor.requires_grad());
}

void require_data(const at::Tensor& weight) {
  if (weight.is_meta()) {
    fail("the model's weights have no data, so it can only be planned\n  apply the plan to the model with its weights");
  }
}

c10::Device label_of(c10::Device device) {
  return is_simulated(device) ? c10::Device(kSimStandIn, device.index()) : device;
}

at::Tensor claim_device(const at::Tensor& host, c10::Device device) {
  return at::detail::make_tensor<LabelledTensor>(host, device);
}

bool only_claims_its_device(const at::Tensor& tensor) {
  return dynamic_cast<const LabelledTensor*>(tensor.unsafeGetTensorImpl()) != nullptr;
}

bool is_simulated(c10::Device device) {
  return device.type() == c10::kPrivateUse1 && c10::get_privateuse1_backend() == "sim";
}

}  // namespace cleave
