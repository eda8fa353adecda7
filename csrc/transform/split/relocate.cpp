#include "transform/split/relocate.h"

#include "support/fail.h"
#include "support/interrupt.h"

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

Relocator::Relocator(Relocation how)
    : how_(how), mover_([this](const at::Tensor& bytes) {
        return how_ == Relocation::kLabel ? bytes.cpu()
                                          : bytes.to(target_, at::kByte, false, /*copy=*/how_ == Relocation::kCopy);
      }) {}

at::Tensor Relocator::operator()(const at::Tensor& tensor, c10::Device device) {
  check_interrupt();
  if (how_ == Relocation::kLabel || !device.is_meta()) {
    require_data(tensor);
  }
  if (!is_plain(tensor)) {
    return how_ == Relocation::kLabel ? tensor : tensor.detach().clone().set_requires_grad(tensor.requires_grad());
  }
  target_ = device;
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
