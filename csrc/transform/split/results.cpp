#include <torch/csrc/jit/api/function_impl.h>
#include <torch/jit.h>

#include "ir/builder.h"
#include "ir/inline_calls.h"
#include "transform/split/transfers.h"

namespace cleave {
namespace {

// TorchScript cannot name a storage, so `as_strided` stands for it. An as_strided view would get a wrong gradient, so a
// tensor that needs one is moved by itself, and then given the view's memory.
constexpr const char* kMoveSource = R"(
def is_ordinary(tensor: Tensor) -> bool:
  if tensor.is_sparse or tensor.is_sparse_csr or tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn:
    return False
  return tensor.numel() > 0 and not tensor.is_conj() and not tensor.is_neg()

def as_real(tensor: Tensor) -> Tensor:
  return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data

def start_of_storage(tensor: Tensor) -> Tensor:
  return as_real(tensor).as_strided([1], [1], 0)

def move_together(tensors: List[Tensor], device: Device) -> List[Tensor]:
  start = as_real(tensors[0]).storage_offset()
  end = 0
  for tensor in tensors:
    real = as_real(tensor)
    last = real.storage_offset()
    for dim in range(real.dim()):
      last += (real.size(dim) - 1) * real.stride(dim)
    start = min(start, real.storage_offset())
    end = max(end, last + 1)
  start -= start % 2
  span = as_real(tensors[0]).as_strided([end - start], [1], start).to(device)
  moved: List[Tensor] = []
  seen: Dict[Tensor, Tensor] = {}
  for tensor in tensors:
    real = as_real(tensor)
    view = span.as_strided(real.size(), real.stride(), real.storage_offset() - start)
    if tensor.is_complex():
      view = torch.view_as_complex(view)
    if tensor.requires_grad:
      tracked = tensor.to(device).clone()
      tracked.set_data(view)
      view = tracked
    moved.append(seen.setdefault(tensor, view))
  return moved

def move_all(tensors: List[Tensor], device: Device) -> List[Tensor]:
  moved = [tensor for tensor in tensors]
  starts: List[Tensor] = []
  groups: List[List[int]] = []
  for place in range(len(tensors)):
    tensor = tensors[place]
    if tensor.device != device and not is_ordinary(tensor):
      moved[place] = tensor.to(device)
    elif tensor.device != device:
      start = start_of_storage(tensor)
      group = len(starts) - 1
      while group >= 0 and not (starts[group].device == start.device and starts[group].is_set_to(start) and
                                starts[group].dtype == start.dtype):
        group -= 1
      if group >= 0:
        groups[group].append(place)
      else:
        starts.append(start)
        groups.append([place])
  for places in groups:
    if len(places) == 1:
      moved[places[0]] = tensors[places[0]].to(device)
    else:
      together = move_together([tensors[place] for place in places], device)
      for at in range(len(places)):
        moved[places[at]] = together[at]
  return moved
)";

}  // namespace

jit::Value* emit_move_keeping_views(jit::Value* value, jit::Value* device) {
  static const auto* const unit = new std::shared_ptr(jit::compile(kMoveSource));
  const Inlined move_all = inline_calls(*jit::toGraphFunction((*unit)->get_function("move_all")).graph(), {});

  jit::Graph& graph = *value->owningGraph();
  jit::Value* tensors = graph.insertNode(graph.createList(c10::TensorType::get(), {}))->output();
  emit_map(value, [&](jit::Value* tensor) {
    graph.insert(aten::append, {tensors, tensor});
    return tensor;
  });
  jit::Value* moved = jit::insertGraph(graph, *move_all.graph, {tensors, device}).front();
  return emit_map(value, [&](jit::Value* /*tensor*/) { return graph.insert(aten::pop, {moved, 0}); });
}

}  // namespace cleave
