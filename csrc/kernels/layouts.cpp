#include "kernels/layouts.h"

#include <c10/util/strides.h>

namespace cleave {
namespace {

struct TurnedMark final : c10::BackendMeta {
  [[nodiscard]] c10::intrusive_ptr<c10::BackendMeta> clone(
      const c10::intrusive_ptr<c10::BackendMeta>& /*self*/) const override {
    return {};
  }
};

const c10::intrusive_ptr<c10::BackendMeta>& turned_mark() {
  static const c10::intrusive_ptr<c10::BackendMeta> mark = c10::make_intrusive<TurnedMark>();
  return mark;
}

}  // namespace

bool is_turned(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->get_backend_meta() == turned_mark().get();
}

void set_turned(const at::Tensor& tensor, bool turned) {
  if (turned != is_turned(tensor)) {
    tensor.unsafeGetTensorImpl()->set_backend_meta(turned ? turned_mark() : nullptr);
  }
}

c10::MemoryFormat original_format(const at::Tensor& tensor) {
  return is_turned(tensor) ? c10::MemoryFormat::Contiguous : tensor.suggest_memory_format();
}

bool follows_order(const at::Tensor& tensor, c10::IntArrayRef order) {
  const c10::DimVector strides =
      is_turned(tensor) ? c10::contiguous_strides(tensor.sizes()) : c10::DimVector(tensor.strides());
  std::int64_t outer = INT64_MAX;
  for (const std::int64_t each : order) {
    const std::int64_t dim = each - (std::ssize(order) - tensor.dim());
    if (dim < 0 || tensor.size(dim) == 1 || strides[dim] == 0) {
      continue;
    }
    if (strides[dim] >= outer) {
      return false;
    }
    outer = strides[dim];
  }
  return true;
}

void turn_or_restore(at::Tensor& result, bool may_turn) {
  if (result.is_contiguous()) {  // Dimensions of size 1 may still have the other layout's strides.
    result.unsafeGetTensorImpl()->empty_tensor_restride(c10::MemoryFormat::Contiguous);
    set_turned(result, false);
  } else if (may_turn) {
    set_turned(result, true);
  } else {
    result = result.contiguous();
  }
}

}  // namespace cleave
