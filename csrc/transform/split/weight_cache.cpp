#include "transform/split/weight_cache.h"

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>
#include <cleave/pass.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

#include <algorithm>
#include <mutex>

#include "ir/node_state.h"
#include "ir/values.h"
#include "ir/write_watch.h"
#include "support/shared_for.h"

namespace cleave {
namespace {

namespace jit = torch::jit;

/// The cached copy of one storage on one device. It is refreshed when the source may have been written to.
class Copy {
 public:
  Copy(const c10::Storage& source, c10::Device device) : watch_(WriteWatch::of(source)), device_(device) {}

  [[nodiscard]] bool is_of(const at::Tensor& tensor) const { return watch_->is_of(tensor); }

  at::Tensor view_for(const at::Tensor& tensor) {
    const std::scoped_lock lock(mutex_);
    const c10::InferenceMode lasting(false);  // The copy outlives this call's mode.
    std::optional<std::uint64_t> generation = watch_->generation(tensor);
    const bool is_current = generation && generation == generation_;
    const bool is_a_part = !tensor.is_non_overlapping_and_dense() || tensor.nbytes() < tensor.storage().nbytes();
    at::Tensor view = StorageMover([&](const at::Tensor& source) {
      if (is_current && bytes_.defined()) {
        return bytes_;
      }
      if (is_a_part && source.is_cpu()) {
        generation = watch_->generation(source);  // All of the storage is sent, so the watch must know all of it.
      }
      // This call may already hold a view of the copy: of another part, or of a storage that is sent at each fetch. A
      // new copy would then take twice the room.
      if ((is_a_part || !generation) && bytes_.defined() && bytes_.numel() == source.numel()) {
        return bytes_.copy_(source);
      }
      bytes_.reset();  // The device may have no room for both.
      bytes_ = source.to(device_);
      return bytes_;
    })(tensor);
    generation_ = generation;
    return view;
  }

 private:
  std::shared_ptr<WriteWatch> watch_;
  c10::Device device_;
  std::mutex mutex_;
  at::Tensor bytes_;
  std::optional<std::uint64_t> generation_;
};

std::shared_ptr<Copy> shared_copy(const c10::Storage& source, c10::Device device) {
  return shared_for<Copy>(std::pair(source.unsafeGetStorageImpl(), device.str()),
                          [&] { return std::make_shared<Copy>(source, device); });
}

/// The cached copies that one node uses. The executor's clones of a graph share them.
class Slot final : public torch::CustomClassHolder {
 public:
  explicit Slot(c10::Device device) : device_(device) {}

  c10::IValue fetch(const c10::IValue& weights) {
    std::size_t position = 0;
    return DeepCopy([&](const at::Tensor& tensor) {
      if (tensor.device() == device_ || !is_plain(tensor)) {
        return tensor;
      }
      if (tensor.requires_grad() && at::GradMode::is_enabled()) {
        return tensor.to(device_);  // A lasting copy would cut the gradient off.
      }
      return copy_at(position++, tensor)->view_for(tensor);
    })(weights);
  }

 private:
  std::shared_ptr<Copy> copy_at(std::size_t position, const at::Tensor& tensor) {
    const std::scoped_lock lock(mutex_);
    copies_.resize(std::max(copies_.size(), position + 1));
    if (!copies_[position] || !copies_[position]->is_of(tensor)) {
      copies_[position] = shared_copy(tensor.storage(), device_);
    }
    return copies_[position];
  }

  c10::Device device_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Copy>> copies_;
};

void fetch_cached_weight(jit::Stack& stack) {
  const c10::IValue slot = jit::pop(stack);
  stack.back() = state_in<Slot>(slot)->fetch(stack.back());
}

}  // namespace

c10::Symbol cached_weight_kind() {
  return c10::Symbol::fromQualString("cleave::_cached_weight");
}

jit::Value* emit_cached_weight(jit::Value* weights, c10::Device device) {
  // Conservative, so that no pass folds it into a constant or merges two of them.
  static const jit::RegisterOperators registered(
      {jit::Operator("cleave::_cached_weight(Any weights, Any slot) -> Any", fetch_cached_weight,
                     c10::AliasAnalysisKind::CONSERVATIVE)});
  jit::Graph& graph = *weights->owningGraph();
  jit::Value* slot = emit_state(graph, c10::make_intrusive<Slot>(device));
  jit::Node* node =
      graph.insertNode(graph.create(cached_weight_kind(), {weights, slot}))->s_(c10::attr::device, device.str());
  return node->output()->setType(c10::unshapedType(weights->type()));
}

void invalidate() {
  WriteWatch::note_unseen_writes();
}

}  // namespace cleave
