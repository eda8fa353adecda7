#include "frontend/sizing/packed_weights.h"

#include "ir/values.h"

namespace cleave {
namespace {

Bytes stored_bytes(const at::Tensor& tensor) {
  if (tensor.is_sparse()) {
    return dense_bytes(tensor._values()) + dense_bytes(tensor._indices());
  }
  if (tensor.layout() == c10::kStrided || tensor.is_mkldnn()) {
    return tensor.is_nested() ? static_cast<Bytes>(tensor.storage().nbytes()) : dense_bytes(tensor);
  }
  // A compressed layout has an index for each value, and one for each row or column.
  const std::int64_t indices = tensor._nnz() + std::ranges::max(tensor.sizes()) + 1;
  return dense_bytes(tensor.values()) + (indices * static_cast<Bytes>(sizeof(std::int64_t)));
}

class PackedBytes {
 public:
  /// The bytes in a value that are not yet counted. `is_inside` says that it is part of a packed object.
  Bytes count(const c10::IValue& value, bool is_inside = false) {
    Bytes bytes = 0;
    if (value.isList() || value.isTuple()) {
      for (const c10::IValue& item : items_of(value)) {
        bytes += count(item, is_inside);
      }
    } else if (value.isTensor() && value.toTensor().defined()) {
      bytes = is_inside || (!is_plain(value.toTensor()) && is_new(value)) ? stored_bytes(value.toTensor()) : 0;
    } else if (value.isObject() && is_native_class(value.type()) && (is_inside || is_new(value))) {
      jit::Function* const unpack = value.toObjectRef().type()->findMethod("__getstate__");
      bytes = unpack == nullptr ? 0 : count((*unpack)({value}), /*is_inside=*/true);
    }
    return bytes;
  }

 private:
  bool is_new(const c10::IValue& value) { return seen_.insert(value.internalToPointer()).second; }

  std::unordered_set<const void*> seen_;
};

}  // namespace

PackedWeights add_packed_weights(const Analysis& analysis, TaskGraph& graph) {
  PackedBytes packed;
  std::unordered_map<const void*, WeightId> known;
  PackedWeights taken;
  for (const MethodAnalysis& method : analysis.methods) {
    for (const jit::Node* node : method.effects.order) {
      const Effect& effect = method.effects.of.at(node);
      if (!effect.on_caller) {
        continue;
      }
      const TaskId task = analysis.task_of.at(node);
      for (const Operand& operand : effect.operands) {
        const auto attribute = method.program.attributes.find(operand.value());
        const Attribute source = attribute != method.program.attributes.end()
                                     ? attribute->second
                                     : Attribute{"constant of " + graph.tasks[task].name,
                                                 jit::toIValue(operand.value()).value_or(c10::IValue())};
        if (!source.value.isPtrType()) {
          continue;
        }
        const void* const identity = source.value.internalToPointer();
        if (const Bytes bytes = packed.count(source.value); bytes > 0) {
          known[identity] =
              graph.weights.add({.name = source.path, .bytes = bytes, .first_user = task, .needs_original = true});
        }
        if (const auto weight = known.find(identity); weight != known.end()) {
          taken.emplace(task, weight->second);
        }
      }
    }
  }
  return taken;
}

void add_packed_reads(const PackedWeights& packed, TaskGraph& graph) {
  std::multimap<TaskId, ValueId> values;
  for (const auto& [task, weight] : packed) {
    values.emplace(task, graph.values.add({.bytes = graph.weights[weight].bytes, .weight = weight}));
  }
  for (Step& step : graph.steps) {
    if (step.flops == 0) {  // Such as a lookup, which reads only some rows.
      continue;
    }
    const auto [first, last] = values.equal_range(step.task);
    for (auto each = first; each != last; ++each) {
      step.uses.push_back({each->second, Use::Kind::kRead});
    }
  }
}

}  // namespace cleave
