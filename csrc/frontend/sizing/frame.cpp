#include "frontend/sizing/frame.h"

namespace cleave {

Frame::Frame(const Analysis& analysis, const MethodAnalysis& method, const RunOptions& options, Recorder& recorder)
    : analysis_(analysis),
      method_(method),
      recorder_(recorder),
      with_data_(options.mode != RunMode::kShapes),
      example_values_(options.values),
      mover_([this](const at::Tensor& bytes) {
        const bool written = written_.contains(bytes.storage().unsafeGetStorageImpl());
        return with_data_ ? bytes.to(at::kCPU, at::kByte, /*non_blocking=*/false, /*copy=*/written) : to_meta(bytes);
      }),
      state_([this](const at::Tensor& tensor) { return stand_in(tensor); }) {
  for (const CopyRules::Group& group : method.copies.groups) {
    for (const std::size_t source : group.sources) {
      for_each_tensor(method.copies.sources[source].value, [&](const at::Tensor& tensor) {
        written_.insert(is_plain(tensor) ? tensor.storage().unsafeGetStorageImpl() : nullptr);
      });
    }
  }
}

at::Tensor Frame::stand_in(const at::Tensor& tensor) {
  if (!is_plain(tensor)) {
    return tensor.detach().clone();
  }
  // Even without gradients, `matmul` copies its other operand if this one requires them.
  at::Tensor result = mover_(tensor).set_requires_grad(tensor.requires_grad());
  if (const auto weight = analysis_.weight_of.find(tensor.storage().unsafeGetStorageImpl());
      weight != analysis_.weight_of.end()) {
    recorder_.identify_weight(result, weight->second);
  }
  return result;
}

Frame::Binding& Frame::operator[](const jit::Value* value) {
  const auto [found, is_new] = bindings_.try_emplace(value);
  if (is_new) {
    if (const auto attribute = method_.program.attributes.find(value); attribute != method_.program.attributes.end()) {
      found->second.value = state_(attribute->second.value);
    } else if (const std::optional<c10::IValue> constant = jit::toIValue(value)) {
      found->second.value =
          method_.effects.host_scalars.contains(value) ? constant->toTensor().clone() : state_(*constant);
    }
  }
  return found->second;
}

void Frame::bind(const jit::Value* value, c10::IValue content, bool bounded) {
  if (example_values_ != nullptr && !bounded) {
    if (content.isTensor() && is_plain(content.toTensor())) {
      (*example_values_)[value] = to_meta(content.toTensor());
    } else if (content.isInt() || content.isBool()) {
      (*example_values_)[value] = content;
    }
  }
  bindings_[value] = {.value = std::move(content), .bounded = bounded};
}

void Frame::drop(const jit::Value* value) {
  if (value->node()->kind() != prim::Constant && !method_.program.attributes.contains(value)) {
    bindings_.erase(value);
  }
}

ValueId Frame::name_to_send(const jit::Value* value) {
  Binding& binding = (*this)[value];
  const ValueId root = recorder_.value_of(binding.value.toTensor());
  const std::size_t writes = writes_[method_.aliases.alias_set(value)] + autograd_events_;
  if (binding.sent_root != root || binding.sent_after != writes) {
    const bool is_fixed = method_.program.attributes.contains(value) || value->node()->kind() == prim::Constant;
    binding.sent = recorder_.rename(binding.value.toTensor(), is_fixed && !method_.aliases.has_data_writers(value));
    binding.sent_root = root;
    binding.sent_after = writes;
  }
  return binding.sent;
}

Frame::Bindings Frame::swap_for_shapes(const std::vector<jit::Value*>& values,
                                       const std::unordered_set<const jit::Value*>& at_risk) {
  DeepCopy copy([&](const at::Tensor& tensor) {
    const bool keeps_data = !is_plain(tensor) || (tensor.dim() == 0 && !tensor.is_meta());
    at::Tensor result = keeps_data ? tensor.clone() : to_meta(tensor);
    recorder_.identify(result, recorder_.value_of(tensor));
    return result;
  });
  Bindings saved;
  for (const jit::Value* value : values) {
    if (holds_mutables(value->type()) || is_module(value->type())) {
      Binding& binding = (*this)[value];
      saved.emplace_back(value, binding);
      if (at_risk.contains(value)) {
        binding.value = copy(binding.value);
      }
    }
  }
  return saved;
}

void Frame::restore(Bindings bindings) {
  for (auto& [value, binding] : bindings) {
    bindings_[value] = std::move(binding);
  }
}

}  // namespace cleave
