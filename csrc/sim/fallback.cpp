#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>

#include <cstring>
#include <mutex>

#include "cuda/kernels.h"
#include "sim/allocator.h"
#include "sim/backend.h"
#include "sim/host_view.h"

namespace cleave::sim {
namespace {

using torch::jit::Stack;

/// The device's generator, advanced by one draw: as on CUDA, its numbers differ from the host's under the same seed.
at::Generator next_draw(c10::DeviceIndex device) {
  at::Generator own = generator(device);
  const std::scoped_lock lock(own.mutex());
  own.get<at::CPUGeneratorImpl>()->random64();
  return own;
}

bool makes_only_views(const c10::FunctionSchema& schema) {
  return !schema.returns().empty() && std::ranges::all_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
}

/// Whether a call can return before its kernel has run. As on CUDA, one whose sizes depend on data cannot.
bool can_be_deferred(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  bool is_simple = schema.name().starts_with("aten::") && !schema.returns().empty() &&
                   !op.hasTag(at::Tag::inplace_view) && !op.hasTag(at::Tag::dynamic_output_shape) &&
                   !op.hasTag(at::Tag::data_dependent_output) && !op.hasTag(at::Tag::nondeterministic_seeded);
  for (const c10::Argument& result : schema.returns()) {
    is_simple = is_simple && result.type()->kind() == c10::TypeKind::TensorType;
  }
  for (const c10::IValue& argument : arguments) {
    is_simple = is_simple && !argument.isStorage();
    map_tensors(argument, [&](const at::Tensor& tensor) {
      is_simple = is_simple && !tensor.is_nested() && (is_sim(tensor.device()) || tensor.dim() == 0);
      return tensor;
    });
  }
  return is_simple;
}

/// Queues a kernel, and returns its results, which are not filled yet. Nothing, if it has to run at once.
///
/// A CPU kernel allocates its own results. So it first runs on zeros, which also raises any error in the shapes.
std::optional<Stack> defer(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, Queue& queue) {
  HostView blanks(/*is_blank=*/true);
  Stack results = blanks.to_host(op, arguments);
  try {
    op.callBoxed(results);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  if (blanks.has_reshaped()) {
    return std::nullopt;
  }
  HostView view;
  Stack inputs = view.to_host(op, arguments);
  for (std::size_t at = 0; at < inputs.size(); ++at) {  // A number on the host is read now.
    if (arguments[at].isTensor() && arguments[at].toTensor().defined() && arguments[at].toTensor().is_cpu()) {
      inputs[at] = arguments[at].toTensor().clone();
      inputs[at].toTensor().unsafeGetTensorImpl()->set_wrapped_number(
          arguments[at].toTensor().unsafeGetTensorImpl()->is_wrapped_number());
    }
  }
  std::vector<at::Tensor> targets;
  for (c10::IValue& result : results) {
    result = blanks.to_sim(result);
    targets.push_back(result.toTensor().defined() ? view.to_host(result.toTensor()) : at::Tensor());
  }
  queue.push([op, inputs = std::move(inputs), targets = std::move(targets), kept = view.storages_to_keep()] {
    Stack stack = inputs;
    op.callBoxed(stack);
    for (std::size_t at = 0; at < targets.size(); ++at) {
      const at::Tensor& made = stack[at].toTensor();
      if (made.defined() && !made.is_alias_of(targets[at]) && made.storage().nbytes() > 0) {
        TORCH_CHECK(made.storage().nbytes() == targets[at].storage().nbytes(), op.operator_name(), " changed its size");
        std::memcpy(targets[at].storage().mutable_data(), made.storage().data(), made.storage().nbytes());
      }
    }
  });
  return results;
}

Stack run_kernel(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const at::NoGradGuard no_grad;  // Autograd has seen this call already, with the device's tensors.
  HostView view;
  Stack stack = view.to_host(op, arguments);
  TORCH_CHECK_NOT_IMPLEMENTED(!is_in_cuda_mode() || cuda::has_kernel(op, arguments), op.operator_name(),
                              " has no kernel for these tensors on CUDA, and so none on sim in CUDA mode");
  if (!makes_only_views(op.schema())) {
    Queue& queue = current_queue(view.device());
    if (queue.defers_kernels() && can_be_deferred(op, arguments)) {
      queue.check_health();
      if (std::optional<Stack> results = defer(op, arguments, queue)) {
        return *std::move(results);
      }
    }
    queue.finish();
  }
  for (std::size_t at = 0; at < stack.size(); ++at) {
    if (stack[at].isNone() && op.schema().arguments()[at].name() == "generator") {
      stack[at] = next_draw(view.device());
    }
  }
  op.callBoxed(stack);
  view.write_back();
  for (c10::IValue& result : stack) {
    result = view.to_sim(result);
  }
  return stack;
}

}  // namespace

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const std::size_t count = op.schema().arguments().size();
  Stack results = run_kernel(op, torch::jit::last(*stack, count));
  torch::jit::drop(*stack, count);
  std::ranges::move(results, std::back_inserter(*stack));
}

at::Tensor copy_nested(const at::Tensor& nested, std::optional<at::ScalarType> dtype,
                       std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                       std::optional<bool> /*pinned*/, bool /*non_blocking*/,
                       std::optional<at::MemoryFormat> /*format*/) {
  return nested_like(buffer_of(nested).to(device.value_or(nested.device()), dtype.value_or(nested.scalar_type()), false,
                                          /*copy=*/true),
                     nested);
}

void run_with_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  const std::size_t first = stack->size() - arguments.size();
  bool needs_gradient = false;
  for (std::size_t i = first; i < stack->size(); ++i) {
    map_tensors((*stack)[i], [&](const at::Tensor& tensor) {
      needs_gradient = needs_gradient || tensor.requires_grad();
      return tensor;
    });
  }
  if (!needs_gradient || !at::GradMode::is_enabled()) {
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    return;
  }
  HostView view;
  view.to_host(op, torch::jit::last(*stack, arguments.size()));  // Only to find the device, and refuse a second one.
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    (*stack)[first + i] = map_tensors((*stack)[first + i], [](const at::Tensor& tensor) { return tensor.cpu(); });
  }
  op.callBoxed(stack);
  for (std::size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& tensor) {
      return tensor.to(c10::Device(c10::kPrivateUse1, view.device()));
    });
  }
}

}  // namespace cleave::sim
