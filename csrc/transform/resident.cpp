#include "transform/resident.h"

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>
#include <cleave/pass.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "analysis/values.h"
#include "transform/node_state.h"

namespace cleave {
namespace {

namespace jit = torch::jit;

std::atomic<std::uint64_t> invalidations = 0;

std::int64_t version_of(c10::TensorImpl& tensor) {
  return tensor.is_inference() ? 0 : tensor.version_counter().current_version();
}

/// One storage on one device.
class Copy {
 public:
  Copy(const c10::Storage& source, c10::Device device) : source_(source.getWeakStorageImpl()), device_(device) {}

  [[nodiscard]] bool is_of(const at::Tensor& tensor) const {
    return source_._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl();
  }

  at::Tensor view_for(const at::Tensor& tensor) {
    const std::scoped_lock lock(mutex_);
    if (!mover_ || is_stale()) {
      watched_.clear();
      invalidations_ = invalidations;
      mover_.emplace([device = device_](const at::Tensor& bytes) { return bytes.to(device); });  // Frees the old first.
    }
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    if (std::ranges::none_of(watched_, [&](const Watched& each) { return each.tensor._unsafe_get_target() == impl; })) {
      watched_.push_back({WeakTensor(tensor.getIntrusivePtr()), version_of(*impl)});
    }
    const c10::InferenceMode lasting(false);  // The copy outlives this call's mode.
    return (*mover_)(tensor);
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Watched {
    WeakTensor tensor;
    std::int64_t version;
  };

  /// Tensors that were loaded over one storage count their versions apart, so each of them is asked.
  [[nodiscard]] bool is_stale() const {
    return invalidations_ != invalidations || std::ranges::any_of(watched_, [](const Watched& each) {
             const auto alive = each.tensor.lock();
             return !alive || version_of(*alive) != each.version;
           });
  }

  c10::weak_intrusive_ptr<c10::StorageImpl> source_;
  c10::Device device_;
  std::mutex mutex_;
  std::optional<StorageMover> mover_;
  std::vector<Watched> watched_;
  std::uint64_t invalidations_ = 0;
};

std::shared_ptr<Copy> shared_copy(const c10::Storage& source, c10::Device device) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, std::string>, std::weak_ptr<Copy>> copies;
  static std::size_t sweep_at = 0;
  const std::scoped_lock lock(mutex);
  if (copies.size() >= sweep_at) {
    std::erase_if(copies, [](const auto& entry) { return entry.second.expired(); });
    sweep_at = (2 * copies.size()) + 64;
  }
  std::weak_ptr<Copy>& known = copies[{source.unsafeGetStorageImpl(), device.str()}];
  std::shared_ptr<Copy> copy = known.lock();
  if (!copy) {
    known = copy = std::make_shared<Copy>(source, device);
  }
  return copy;
}

/// The copies that one node uses. The executor's clones of a graph share them.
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

void fetch_resident(jit::Stack& stack) {
  const c10::IValue slot = jit::pop(stack);
  stack.back() = state_in<Slot>(slot)->fetch(stack.back());
}

}  // namespace

c10::Symbol resident_kind() {
  return c10::Symbol::fromQualString("cleave::_resident");
}

jit::Value* emit_resident(jit::Value* weights, c10::Device device) {
  // Conservative, so that no pass folds it into a constant or merges two of them.
  static const jit::RegisterOperators registered({jit::Operator("cleave::_resident(Any weights, Any slot) -> Any",
                                                                fetch_resident, c10::AliasAnalysisKind::CONSERVATIVE)});
  jit::Graph& graph = *weights->owningGraph();
  jit::Value* slot = emit_state(graph, c10::make_intrusive<Slot>(device));
  jit::Node* node =
      graph.insertNode(graph.create(resident_kind(), {weights, slot}))->s_(c10::attr::device, device.str());
  return node->output()->setType(c10::unshapedType(weights->type()));
}

void invalidate() {
  ++invalidations;
}

}  // namespace cleave
