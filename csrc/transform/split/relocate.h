#pragma once

#include <ATen/core/Tensor.h>

#include "ir/values.h"
#include "support/immovable.h"

namespace cleave {

/// Stands for the simulated devices in a file while it is written. See `draft_module`.
inline constexpr c10::DeviceType kSimStandIn = c10::DeviceType::IDEEP;

enum class Relocation : std::uint8_t {
  kCopy,   ///< Tensors are copied to their devices.
  kShare,  ///< The same, but one that is on its device already is shared with the original.
  kLabel,  ///< Tensors stay on the host, and only claim their devices. They are good for saving, and nothing else.
};

/// Puts tensors on devices storage by storage, so that views and tied weights stay so.
class Relocator : Immovable {
 public:
  explicit Relocator(Relocation how);

  /// All tensors of one storage must be given the same device.
  at::Tensor operator()(const at::Tensor& tensor, c10::Device device);

 private:
  Relocation how_;
  c10::Device target_ = c10::kCPU;
  StorageMover mover_;
};

/// Throws for a weight on the meta device.
void require_data(const at::Tensor& weight);

/// What a tensor that was relocated by label gives as its device.
c10::Device label_of(c10::Device device);

/// A tensor in host memory that gives `device` as its own. No operator may compute on it.
at::Tensor claim_device(const at::Tensor& host, c10::Device device);
bool only_claims_its_device(const at::Tensor& tensor);

bool is_simulated(c10::Device device);

}  // namespace cleave
