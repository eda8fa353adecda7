#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/Event.h>

#include <exception>
#include <optional>

#include "support/immovable.h"

namespace cleave {

class Copier;

/// One copy of a weight to a device, which a thread of that device makes while the caller goes on.
///
/// The caller allocates the target, on its own stream, so the memory is taken and freed in the order that the plan has.
/// On CUDA, the copy goes through pinned memory on a stream of its own, and events order the two streams.
class PendingFetch final : public torch::CustomClassHolder, Immovable {
 public:
  PendingFetch(at::Tensor weight, c10::Device device);
  /// Withdraws the copy, or waits for its end, unless `finish` has been called.
  ~PendingFetch() override;

  /// The copy, which work on this thread's stream may read from now on. Throws if it could not be made.
  at::Tensor finish();

 private:
  friend class Copier;

  at::Tensor source_;
  at::Tensor target_;
  Copier* copier_ = nullptr;  ///< Null if the copy was made at once, or is finished.
  // With streams: the earlier work that may still use the target's memory, and the copy's end.
  std::optional<c10::Event> room_;
  std::optional<c10::Event> arrival_;
  // These belong to the copier's lock.
  bool is_done_ = false;
  std::exception_ptr error_;
};

}  // namespace cleave
