#include "cost/memory_estimate.h"

#include <algorithm>

namespace cleave {

bool MemoryEstimate::try_add(NodeId node, DeviceId device, Bytes room) {
  if (!problem_->allows(node, device)) {
    return false;
  }
  add(node);
  if (bytes() > room) {
    remove(node);
    return false;
  }
  return true;
}

void MemoryEstimate::change(NodeId node, int sign) {
  const Load& load = problem_->nodes[node].load;
  size_ += sign * load.size;
  if (load.working > 0) {
    const auto entry = working_.try_emplace(load.working).first;
    entry->second += sign;
    if (entry->second == 0) {
      working_.erase(entry);
    }
  }
  for (const TensorId id : problem_->touched[node]) {
    const Problem::Tensor& tensor = problem_->tensors[id];
    if (tensor.held_per_reader + tensor.held_per_device == 0) {
      continue;
    }
    Use& use = uses_[id];
    const auto held = [&] {
      return use.made_here || use.readers == 0 ? 0 : tensor.held_per_device + (use.readers * tensor.held_per_reader);
    };
    size_ -= held();
    if (tensor.maker == node) {
      use.made_here = sign > 0;
    } else {
      use.readers += sign * (tensor.held_per_reader > 0 ? std::ranges::count(problem_->readers[id], node) : 1);
    }
    size_ += held();
  }
}

}  // namespace cleave
