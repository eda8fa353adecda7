#include "transform/prune/trim.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "ir/clone_module.h"
#include "ir/values.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

/// Copies tensors so that those that overlap or touch still share a storage, and nothing else of it is kept.
class Compactor {
 public:
  void add(const at::Tensor& tensor) {
    if (!is_plain(tensor) || tensor.numel() == 0) {
      return;
    }
    Spans& spans = spans_[tensor.storage().unsafeGetStorageImpl()];
    auto [first, last] = span_of(tensor);
    auto next = spans.upper_bound(last);
    while (next != spans.begin() && std::prev(next)->second.end >= first) {
      first = std::min(first, std::prev(next)->first);
      last = std::max(last, std::prev(next)->second.end);
      spans.erase(std::prev(next));
    }
    spans[first].end = last;
  }

  /// The tensor must have been added.
  at::Tensor operator()(const at::Tensor& tensor) {
    check_interrupt();
    if (!is_plain(tensor) || tensor.numel() == 0) {
      return tensor.detach().clone().set_requires_grad(tensor.requires_grad());
    }
    auto& [first, span] =
        *std::prev(spans_.at(tensor.storage().unsafeGetStorageImpl()).upper_bound(span_of(tensor).first));
    if (!span.bytes.defined()) {
      span.bytes = at::empty({0}, tensor.options().dtype(at::kByte))
                       .set_(tensor.storage(), first, {span.end - first}, {1})
                       .clone();
    }
    at::Tensor copy = at::empty({0}, tensor.options())
                          .set_(span.bytes.storage(), tensor.storage_offset() - (first / tensor.element_size()),
                                tensor.sizes(), tensor.strides());
    copy._set_conj(tensor.is_conj());
    copy._set_neg(tensor.is_neg());
    return copy.set_requires_grad(tensor.requires_grad());
  }

 private:
  struct Span {
    Bytes end = 0;
    at::Tensor bytes;
  };
  using Spans = std::map<Bytes, Span>;

  /// The bytes of its storage that a tensor covers. The start is rounded down, so that the copy keeps its alignment.
  static std::pair<Bytes, Bytes> span_of(const at::Tensor& tensor) {
    constexpr Bytes kAlignment = 64;
    Bytes last = tensor.storage_offset();
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      last += (tensor.size(dim) - 1) * tensor.stride(dim);
    }
    return {tensor.storage_offset() * tensor.element_size() / kAlignment * kAlignment,
            (last + 1) * tensor.element_size()};
  }

  std::unordered_map<const c10::StorageImpl*, Spans> spans_;
};

class Trimmer {
 public:
  Trimmer(const jit::Module& module, const std::unordered_set<std::string>& used,
          const std::vector<std::string>& reserved)
      : module_(module), reserved_(reserved.begin(), reserved.end()), unit_(unit_beside(module)) {
    const auto lead_to = [&](const std::string& path) {
      for (std::size_t end = path.size(); end != std::string::npos && on_the_way_.insert(path.substr(0, end)).second;) {
        end = end == 0 ? std::string::npos : path.rfind('.', end - 1);
      }
    };
    for (const std::string& path : used) {
      lead_to(path);
    }
    for (const std::string& path : reserved) {
      lead_to(path);
    }
  }

  Trimmed run(const std::vector<c10::IValue>& constants) && {
    choose(module_._ivalue(), "", reserved_.contains(""));
    for (const c10::IValue& each : constants) {
      note_tensors(each);
    }
    result_.root = build(module_._ivalue(), "").toModule();
    result_.constants = c10::fmap(constants, [&](const c10::IValue& each) { return copy_(each); });
    return std::move(result_);
  }

 private:
  using Object = c10::intrusive_ptr<c10::ivalue::Object>;

  static bool is_open(const c10::IValue& value) {
    return value.isModule() && !value.toObjectRef().type()->hasMethod("__getstate__");
  }

  void note_tensors(const c10::IValue& value) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      compactor_.add(tensor);
      tensors_.insert(tensor.unsafeGetTensorImpl());
    });
  }

  /// A module may be at several paths, and keeps what any of them needs.
  void choose(const Object& module, const std::string& path, bool keeps_all) {
    for (std::size_t slot = 0; slot < module->slots().size(); ++slot) {
      const c10::IValue& value = module->getSlot(slot);
      const std::string inner = child_path(path, module->type()->getAttributeName(slot));
      if (keeps_all || on_the_way_.contains(inner) || !(value.isModule() || is_weight(value))) {
        kept_.emplace(module.get(), slot);
        if (is_open(value)) {
          choose(value.toObject(), inner, keeps_all || reserved_.contains(inner));
        } else {
          note_tensors(value);
        }
      }
    }
  }

  c10::IValue build(const Object& module, const std::string& path) {
    const c10::ClassTypePtr type = module->type();
    const std::string name = fmt::format("__torch__.pruned.___torch_mangle_{}.{}", built_.size(),
                                         type->name().value_or(c10::QualifiedName("Module")).name());
    const auto found = built_.find(module.get());
    const bool is_new = found == built_.end();
    jit::Module copy = is_new ? built_.emplace(module.get(), jit::Module(name, unit_)).first->second : found->second;
    result_.modules.emplace(path, copy);
    for (std::size_t slot = 0; slot < type->numAttributes(); ++slot) {
      // A recurrent layer reads its parameters from a list. They must stay parameters, for `to` and for training.
      const c10::IValue& value = module->getSlot(slot);
      if (!kept_.contains({module.get(), slot}) &&
          !(value.isTensor() && tensors_.contains(value.unsafeToTensorImpl()))) {
        continue;
      }
      const std::string& attribute = type->getAttributeName(slot);
      const c10::IValue own = is_open(value) ? build(value.toObject(), child_path(path, attribute)) : copy_(value);
      if (is_new) {
        copy.register_attribute(attribute, own.isModule() ? own.type() : type->getAttribute(slot), own,
                                type->is_parameter(slot), type->is_buffer(slot));
      }
    }
    for (std::size_t slot = 0; is_new && slot < type->numConstants(); ++slot) {
      copy.type()->addConstant(type->getConstantName(slot), type->getConstant(slot));
    }
    return copy._ivalue();
  }

  const jit::Module& module_;
  std::unordered_set<std::string> reserved_;
  std::unordered_set<std::string> on_the_way_;  ///< The paths that stay, and those of the modules that hold them.
  std::set<std::pair<const void*, std::size_t>> kept_;
  std::shared_ptr<jit::CompilationUnit> unit_;
  std::unordered_set<const c10::TensorImpl*> tensors_;
  Compactor compactor_;
  DeepCopy copy_{[this](const at::Tensor& tensor) { return compactor_(tensor); }};
  std::unordered_map<const void*, jit::Module> built_;
  Trimmed result_;
};

}  // namespace

Trimmed trim(const jit::Module& module, const std::unordered_set<std::string>& used,
             const std::vector<std::string>& reserved, const std::vector<c10::IValue>& constants) {
  return Trimmer(module, used, reserved).run(constants);
}

}  // namespace cleave
