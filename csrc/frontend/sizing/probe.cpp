#include "frontend/sizing/probe.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/ones_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <unordered_set>

#include "alias/operators.h"
#include "cuda/kernels.h"
#include "frontend/sizing/cuda_equivalents.h"
#include "frontend/sizing/kernel_costs.h"
#include "frontend/sizing/packed_flops.h"
#include "frontend/sizing/shape_rules.h"
#include "frontend/sizing/trial.h"
#include "ir/values.h"

namespace cleave {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

// The one mode key that PyTorch leaves free. It ranks above autograd, so composite operators arrive here whole.
constexpr DispatchKey kProbeKey = DispatchKey::TESTING_ONLY_GenericMode;

struct Probe {
  Observation seen;
  ProbeOptions options;
  Bytes resolved = 0;  ///< The copies that the operators under way have made of their conjugated or negated inputs.
};

thread_local Probe* active_probe = nullptr;

/// The dispatch key of the kernel that decomposes `op` into other operators. Nullopt if `op` is to be sized whole.
std::optional<DispatchKey> composite_key(const c10::OperatorHandle& op) {
  static const std::unordered_set<std::string> kWhole{"aten::copy_",        "aten::convolution",
                                                      "aten::_convolution", "aten::scaled_dot_product_attention",
                                                      "aten::lstm",         "aten::gru"};
  const c10::OperatorName& name = op.operator_name();
  // A custom operator's body may read its tensors' memory, and meta tensors have none.
  if (!(name.name.starts_with("aten::") || is_fused(name.name)) || op.hasKernelForDispatchKey(DispatchKey::CPU) ||
      (kWhole.contains(name.name) && name.overload_name != "out")) {
    return std::nullopt;
  }
  for (const DispatchKey key : {DispatchKey::CompositeExplicitAutogradNonFunctional,
                                DispatchKey::CompositeExplicitAutograd, DispatchKey::CompositeImplicitAutograd}) {
    if (op.hasKernelForDispatchKey(key)) {
      return key;
    }
  }
  return std::nullopt;
}

/// Runs a kernel and leaves the default generator's state as it was. Returns whether it may have drawn random numbers.
bool run_without_disturbing_the_generator(const c10::OperatorHandle& op, Stack& stack) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) {
    op.callBoxed(stack);
    return false;
  }
  if (const std::optional<int> slot = op.schema().argumentIndexWithName("generator")) {
    stack[*slot] = at::detail::createCPUGenerator();
    op.callBoxed(stack);
    return true;
  }
  // Attention and recurrent layers take no generator, so if their dropout is on, the default one's state is restored.
  at::Generator shared = at::detail::getDefaultCPUGenerator();
  const auto is_off = [&](const char* name) {
    const std::optional<int> slot = op.schema().argumentIndexWithName(name);
    return slot && stack[*slot].isScalar() && stack[*slot].toScalar().toDouble() == 0;
  };
  if (is_off("train") || is_off("dropout") || is_off("dropout_p")) {
    op.callBoxed(stack);
    return false;
  }
  const at::Tensor state = [&] {
    const std::scoped_lock lock(shared.mutex());
    return shared.get_state();
  }();
  const auto restore = c10::make_scope_exit([&] {
    const std::scoped_lock lock(shared.mutex());
    shared.set_state(state);
  });
  op.callBoxed(stack);
  return true;
}

void run_kernel(const c10::OperatorHandle& op, Stack& stack, Probe& probe) {
  const Stack arguments = stack;
  bool on_meta = false;
  bool all_plain = true;
  std::unordered_map<const c10::StorageImpl*, std::size_t> before;
  for (const c10::IValue& argument : arguments) {
    on_meta = on_meta || (argument.isDevice() && argument.toDevice().is_meta());
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      on_meta = on_meta || tensor.is_meta();
      all_plain = all_plain && is_plain(tensor);
      if (is_plain(tensor)) {
        before[tensor.storage().unsafeGetStorageImpl()] = tensor.storage().nbytes();
      }
    });
  }
  probe.seen.has_count |= op.hasTag(at::Tag::dynamic_output_shape) || op.operator_name().name == "torchvision::nms";
  if (all_plain && !on_meta && tests_a_mask(op, stack)) {
    probe.seen.has_count = true;
    if (probe.options.fills_masks) {
      stack[0] = at::ones_like(stack[0].toTensor());
    }
  }
  std::optional<std::int64_t> count;
  if (all_plain && (on_meta || probe.options.replaces_counts)) {
    count = select_first(op, stack, probe.options.counts);
  }
  const bool needs_trial =
      probe.options.with_trials && all_plain && !count && !has_shape_rule(op) && !has_cost_rule(op);
  const std::optional<Trial> trial = needs_trial ? Trial::run(op, arguments) : std::nullopt;
  if (count) {
    probe.seen.count = std::max(probe.seen.count, count);
  } else if (on_meta) {
    infer_results(op, stack);
  } else {
    probe.seen.draws |= run_without_disturbing_the_generator(op, stack);
  }
  if (trial) {
    trial->correct(stack);
  }

  for (const c10::IValue& result : stack) {
    for_each_tensor(result, [&](const at::Tensor& tensor) {
      if (is_plain(tensor)) {
        std::size_t& known = before[tensor.storage().unsafeGetStorageImpl()];
        if (tensor.storage().nbytes() > known) {
          known = tensor.storage().nbytes();
          probe.seen.allocations.emplace_back(tensor.storage().getWeakStorageImpl(), known);
        }
      }
    });
  }
  std::erase_if(probe.seen.allocations, [](const auto& allocation) { return allocation.first.expired(); });
  const KernelCost cost = all_plain ? kernel_cost(op, arguments, stack) : KernelCost();
  const Bytes hidden = probe.resolved + cost.hidden + (trial ? trial->temporaries(stack) : 0);
  probe.seen.most_allocated = std::max(probe.seen.most_allocated, hidden + live_bytes(probe.seen.allocations));
  probe.seen.flops += cost.flops + packed_flops(op, arguments, stack);
}

void run_composite(const c10::OperatorHandle& op, DispatchKey key, Stack& stack, Probe& probe) {
  const std::string& name = op.operator_name().name;
  if (name == "aten::_linalg_check_errors") {  // It skips meta tensors, and otherwise starts like this.
    static_cast<void>(torch::jit::last(stack, op.schema().arguments().size())[0].toTensor().any());
  }
  op.callBoxedForDispatchKey(key, stack);
  // On the host alone, this allocates behind the dispatcher's back.
  if (const at::Tensor made = name == "aten::scalar_tensor" ? stack.back().toTensor() : at::Tensor();
      made.defined() && made.is_cpu()) {
    probe.seen.allocations.emplace_back(made.storage().getWeakStorageImpl(), made.storage().nbytes());
  }
}

/// The bytes of the copies that the dispatcher makes for an operator which cannot take a lazily conjugated or negated
/// tensor as it is.
Bytes resolved_copies(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  Bytes bytes = 0;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      bytes += tensor.is_conj() && !op.hasKernelForDispatchKey(DispatchKey::Conjugate) ? dense_bytes(tensor) : 0;
      bytes += tensor.is_neg() && !op.hasKernelForDispatchKey(DispatchKey::Negative) ? dense_bytes(tensor) : 0;
    });
  }
  return bytes;
}

void intercept(const c10::OperatorHandle& op, Stack* stack) {
  Probe& probe = *active_probe;
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const auto first = static_cast<std::ptrdiff_t>(stack->size() - arguments.size());
  const bool all_plain = std::ranges::all_of(arguments, [](const c10::IValue& argument) {
    return !argument.isTensor() || !argument.toTensor().defined() || is_plain(argument.toTensor());
  });
  probe.seen.lacks_cuda_kernel |= all_plain && !cuda::has_kernel(op, arguments);
  probe.seen.cuda_temporaries = std::max(probe.seen.cuda_temporaries, cuda_temporaries(op, arguments));

  // An operator that decomposes gets its inputs as they are, and the copies are those of the operators inside it.
  const std::optional<DispatchKey> key = composite_key(op);
  const Bytes outer = probe.resolved;
  const auto restore = c10::make_scope_exit([&] { probe.resolved = outer; });
  if (key != DispatchKey::CompositeImplicitAutograd) {
    probe.resolved = std::max(outer, resolved_copies(op, arguments));
  }
  if (key && all_plain && (!probe.options.with_autograd || key == DispatchKey::CompositeImplicitAutograd)) {
    run_composite(op, *key, *stack, probe);
    return;
  }
  Stack own(std::make_move_iterator(stack->begin() + first), std::make_move_iterator(stack->end()));
  stack->resize(first);
  if (!cuda::is_only_for_cuda(op) || !run_cuda_equivalent(op, own)) {
    const c10::impl::ExcludeDispatchKeyGuard inside_kernel(kProbeKey);
    run_kernel(op, own, probe);
  }
  stack->insert(stack->end(), std::make_move_iterator(own.begin()), std::make_move_iterator(own.end()));
}

void register_probe() {
  static const torch::Library* const library = [] {
    auto* made = new torch::Library(torch::Library::IMPL, "_", kProbeKey, __FILE__, __LINE__);
    made->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
    return made;
  }();
  static_cast<void>(library);
}

}  // namespace

Bytes live_bytes(const Allocations& allocations) {
  Bytes total = 0;
  for (const auto& [storage, bytes] : allocations) {
    total += storage.expired() ? 0 : bytes;
  }
  return total;
}

Observation observe(const std::function<void()>& call, const ProbeOptions& options) {
  register_probe();
  Probe probe{{}, options};
  Probe* const outer = std::exchange(active_probe, &probe);
  const auto restore = c10::make_scope_exit([&] { active_probe = outer; });
  const c10::impl::IncludeDispatchKeyGuard probing(kProbeKey);
  call();
  return std::move(probe.seen);
}

}  // namespace cleave
