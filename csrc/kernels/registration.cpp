#include "kernels/registration.h"

#include <torch/library.h>

#include "kernels/group.h"

namespace cleave {
namespace {

template <bool kMany>
void call_fused(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  Arguments arguments;
  const c10::IValue floats = torch::jit::pop(*stack);
  const c10::IValue ints = torch::jit::pop(*stack);
  for (const c10::IValue& each : floats.toListRef()) {
    arguments.floats.push_back(each.toDouble());
  }
  for (const c10::IValue& each : ints.toListRef()) {
    arguments.ints.push_back(each.toInt());
  }
  for (const c10::IValue& each : stack->back().toListRef()) {
    arguments.tensors.push_back(each.isNone() ? at::Tensor() : each.toTensor());
  }
  stack->pop_back();  // With the list gone, a tensor at its last use has no other owner.
  Tensors outputs = FusedKernel::of(stack->back().toStringRef())(std::move(arguments));
  stack->back() = kMany ? c10::IValue(c10::List<at::Tensor>(outputs)) : c10::IValue(std::move(outputs.front()));
}

}  // namespace

void register_fused_operators() {}

// The operators are registered as composite, so that autograd and other devices see the original operators.
TORCH_LIBRARY_FRAGMENT(cleave, library) {
  library.def("fused(str recipe, Tensor[] tensors, int[] ints, float[] floats) -> Tensor",
              torch::CppFunction::makeFromBoxedFunction<&call_fused<false>>());
  // For a layer whose bias may be None.
  library.def("fused.optional(str recipe, Tensor?[] tensors, int[] ints, float[] floats) -> Tensor",
              torch::CppFunction::makeFromBoxedFunction<&call_fused<false>>());
  library.def("fused_many(str recipe, Tensor[] tensors, int[] ints, float[] floats) -> Tensor[]",
              torch::CppFunction::makeFromBoxedFunction<&call_fused<true>>());
}

}  // namespace cleave
