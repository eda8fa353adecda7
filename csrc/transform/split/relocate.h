#pragma once

#include <ATen/core/Tensor.h>

#include "ir/values.h"
#include "support/immovable.h"
#include "support/mapped_ranges.h"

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
  /// With `spares_pages`, a tensor in a mapped file is read without making that mapping resident.
  explicit Relocator(Relocation how, bool spares_pages = false);

  /// All tensors of one storage must be given the same device. One that is to stay `in_file` needs `spares_pages`.
  at::Tensor operator()(const at::Tensor& tensor, c10::Device device, bool in_file = false);

  /// The bytes of the tensors that were to stay in a file, and have none.
  [[nodiscard]] Bytes bytes_without_file() const { return without_file_; }

 private:
  at::Tensor move(const at::Tensor& bytes);

  Relocation how_;
  std::optional<MappedRanges> ranges_;
  c10::Device target_ = c10::kCPU;
  bool in_file_ = false;
  Bytes without_file_ = 0;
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
