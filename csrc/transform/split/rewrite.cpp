#include "transform/split/rewrite.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>

#include <algorithm>
#include <map>

#include "ir/clone_module.h"
#include "ir/insertions.h"
#include "ir/passes.h"
#include "shard/planned.h"
#include "shard/shards.h"
#include "shard/weight_uses.h"
#include "support/fail.h"
#include "transform/split/stages.h"
#include "transform/split/transfers.h"
#include "transform/stream/fetches.h"
#include "transform/stream/file_weights.h"

namespace cleave {
namespace {

using Path = std::vector<std::string>;

/// Marks a module as split. It is a class constant, because freezing drops attributes and inlines the stages.
constexpr const char* kSplitMark = "_cleave_split";

class Rewriter {
 public:
  Rewriter(const jit::Module& module, const Analysis& analysis, const Layout& layout, Relocation relocation)
      : module_(module),
        planned_(analysis),
        layout_(layout),
        relocator_(relocation, /*spares_pages=*/!layout.placement.in_file.empty()),
        copy_([this](const at::Tensor& tensor) {
          if (is_sharded(tensor)) {
            return at::empty({0}, tensor.options().device(c10::kCPU)).set_requires_grad(tensor.requires_grad());
          }
          const DeviceId device = device_of(tensor);
          return relocator_(tensor, device == kNone<DeviceId> ? tensor.device() : layout_.devices[device],
                            is_in_file(tensor));
        }),
        rebound_(rebound_attributes(module)),
        device_anchors_(layout.devices.size()) {
    for (const auto& [storage, weight] : analysis.weight_of) {
      homes_[storage] = layout.placement.home[weight];
    }
    clone_ = clone_module_type(module, copy_);
    find_anchors(module, {});
    add_shards();
    if (!layout.placement.offloaded.empty()) {
      fetch_ = &define_fetch(*clone_._ivalue()->compilation_unit());
    }
  }

  jit::Module run(const Analysis& analysis) && {
    for (jit::Function* function : functions_of(module_)) {
      const auto planned = std::ranges::find(analysis.methods, function->name(),
                                             [](const MethodAnalysis& method) { return method.program.method; });
      if (planned != analysis.methods.end()) {
        reorder(analysis, *planned, layout_.placement.order);
        const auto [prologue_end, trailers] = place(
            analysis, *planned,
            {layout_.placement.device, layout_.placement.early, layout_.placement.fetches, layout_.placement.refetch});
        outline_stages(analysis, *planned, layout_.stages, prologue_end, trailers,
                       *clone_._ivalue()->compilation_unit());
        finish(*function, *planned);
        continue;
      }
      Analysis other = analyze({prepare(module_, *function)}, {});
      shard::use_shards(other, planned_.sharded);
      reorder(other, other.methods[0], other.graph.top_level);
      const Labels labels = follow_weights(other);
      place(other, other.methods[0], {.labels = labels, .refetch = layout_.placement.refetch});
      finish(*function, other.methods[0]);
    }
    add_properties(clone_, module_);
    mark_as_split(clone_);
    check_room_without_file(relocator_, layout_.spare_on_host);
    if (fetch_ != nullptr) {
      list_weights_in_file();
    }
    return clone_;
  }

 private:
  [[nodiscard]] bool is_in_file(const c10::IValue& value) const {
    return !layout_.placement.in_file.empty() && holds_any(value, planned_, layout_.placement.in_file);
  }

  [[nodiscard]] bool is_sharded(const at::Tensor& tensor) const {
    return std::ranges::any_of(planned_.sharded,
                               [&](const ShardedWeight& each) { return shard::is_same_view(tensor, each.whole); });
  }

  /// Gives the root each shard, as a parameter or a buffer if its weight was one. The weight itself is left empty.
  void add_shards() {
    const auto strings = c10::ListType::ofStrings();
    c10::impl::GenericList table(c10::TupleType::create({strings, c10::IntType::get(), strings}));
    for (const ShardedWeight& weight : planned_.sharded) {
      c10::List<std::string> paths;
      const auto add_paths = [&](const auto& named) {
        const std::size_t before = paths.size();
        for (const auto& each : named) {
          if (shard::is_same_view(each.value, weight.whole)) {
            paths.push_back(each.name);
          }
        }
        return paths.size() > before;
      };
      const bool is_parameter = add_paths(module_.named_parameters());
      const bool is_buffer = add_paths(module_.named_buffers()) && !is_parameter;
      c10::List<std::string> attributes;
      for (const ShardedWeight::Shard& each : weight.shards) {
        const DeviceId device = device_of(each.tensor);
        const at::Tensor placed =
            relocator_(shard::contents_of(weight, each),
                       device == kNone<DeviceId> ? c10::kCPU : layout_.devices[device], is_in_file(each.tensor));
        clone_.register_attribute(each.attribute, c10::TensorType::get(), placed, is_parameter, is_buffer);
        attributes.push_back(each.attribute);
        if (device != kNone<DeviceId> && !paths.empty()) {
          registered_.insert(each.name);
          if (device_anchors_[device].path.empty()) {
            device_anchors_[device] = {{each.attribute}, true};
          }
        }
      }
      table.push_back(c10::ivalue::Tuple::create(paths, weight.dim, attributes));
    }
    if (!table.empty()) {
      clone_.register_attribute(kShardsAttribute, c10::ListType::create(table.elementType()), table);
    }
  }

  /// Tells `load` which weights to leave in the split's own file.
  void list_weights_in_file() {
    c10::List<std::string> paths;
    for (const jit::NameValue& attribute : module_.named_attributes()) {
      if (!attribute.value.isModule() && is_in_file(attribute.value)) {
        paths.push_back(attribute.name);
      }
    }
    for (const ShardedWeight& weight : planned_.sharded) {
      for (const ShardedWeight::Shard& each : weight.shards) {
        if (is_in_file(each.tensor)) {
          paths.push_back(each.attribute);
        }
      }
    }
    for (std::size_t number = 0; number < constants_.size(); ++number) {
      if (is_in_file(constants_[number])) {
        paths.push_back(name_of_constant(number));
      }
    }
    clone_.register_attribute(kInFileAttribute, c10::ListType::ofStrings(), paths);
  }

  static std::string name_of_constant(std::size_t number) { return fmt::format("_cleave_constant_{}", number); }

  [[nodiscard]] DeviceId device_of(const at::Tensor& tensor) const {
    const auto found = homes_.find(is_plain(tensor) ? tensor.storage().unsafeGetStorageImpl() : nullptr);
    return found == homes_.end() ? kNone<DeviceId> : found->second;
  }

  /// The one device of all the tensors in a value, or none.
  [[nodiscard]] DeviceId device_of(const c10::IValue& value) const {
    std::optional<DeviceId> common;
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      common = !common || *common == device_of(tensor) ? device_of(tensor) : kNone<DeviceId>;
    });
    return common.value_or(kNone<DeviceId>);
  }

  /// Parameters and buffers make the best anchors: `to` moves them, and the code then follows.
  void find_anchors(const jit::Module& module, const Path& path) {
    const c10::ClassTypePtr type = module.type();
    for (std::size_t slot = 0; slot < type->numAttributes(); ++slot) {
      const c10::IValue& value = module._ivalue()->getSlot(slot);
      Path inner = path;
      inner.push_back(type->getAttributeName(slot));
      if (value.isModule() && type->getAttribute(slot)->kind() == c10::TypeKind::ClassType) {
        find_anchors(value.toModule(), inner);
      } else if ((type->is_parameter(slot) || type->is_buffer(slot)) && !rebound_.contains(inner.back())) {
        const DeviceId device = device_of(value);
        registered_.insert(fmt::format("{}", fmt::join(inner, ".")));
        if (device != kNone<DeviceId> && device_anchors_[device].path.empty() && is_tensor(type->getAttribute(slot))) {
          device_anchors_[device] = {inner, true};
        }
      }
    }
  }

  /// Places a method that has no plan: each operator beside its weights, or else where the operator before it ran.
  Labels follow_weights(const Analysis& analysis) const {
    Labels labels(analysis.graph.tasks.size(), kNone<DeviceId>);
    std::map<TaskId, DeviceId> wanted;
    for (const CopyRules::Source& source : analysis.methods[0].copies.sources) {
      if (source.first_reader != nullptr) {
        wanted.emplace(analysis.task_of.at(source.first_reader), device_of(source.value));
      }
    }
    DeviceId current = kNone<DeviceId>;
    for (const TaskId id : labels.ids()) {
      if (wanted.contains(id)) {
        current = wanted.at(id);
      }
      labels[id] = current;
    }
    return labels;
  }

  /// Inserts a method's transfers. Returns the end of the prologue that defines its device anchors, and the trailers.
  std::pair<const jit::Node*, Trailers> place(const Analysis& analysis, const MethodAnalysis& method, Moves moves) {
    jit::Graph& graph = *method.program.graph;
    graph.inputs()[0]->setType(clone_.type());
    DeviceAnchors anchors(analysis, method, [&](DeviceId device) {
      jit::Value* anchor = graph.inputs()[0];
      for (const std::string& name : anchor_of(device)) {
        anchor = graph.insertGetAttr(anchor, name);
      }
      return anchor;
    });
    for (const auto& [value, attribute] : method.program.attributes) {
      if (registered_.contains(attribute.path) && device_of(attribute.value) != kNone<DeviceId> &&
          !is_in_file(attribute.value)) {
        anchors.settle(value, device_of(attribute.value));
      }
    }
    const std::vector<std::pair<jit::Value*, jit::Value*>> hoisted = hoist_constants(method, anchors);
    if (fetch_ != nullptr) {
      moves.is_offloaded = [&](const c10::IValue& value) {
        return holds_any(value, planned_, layout_.placement.offloaded);
      };
      moves.emit_fetch = [&](jit::Value* weight, jit::Value* device) {
        return emit_fetch_call(*fetch_, weight, device);
      };
    }
    Trailers trailers = insert_transfers(analysis, method, moves, anchors);
    for (const auto& [constant, attribute] : hoisted) {
      constant->replaceAllUsesWith(attribute);
    }
    unfold_generators(graph);
    return {anchors.prologue_end(), std::move(trailers)};
  }

  /// Weights that are constants become attributes, or the executor would fold their devices into the code.
  /// Returns each constant with the value that is to replace it.
  std::vector<std::pair<jit::Value*, jit::Value*>> hoist_constants(const MethodAnalysis& method,
                                                                   DeviceAnchors& anchors) {
    jit::Graph& graph = *method.program.graph;
    std::vector<jit::Value*> constants;
    for_each_node(graph.block(), [&](jit::Node* node) {
      if (node->kind() == prim::Constant && holds_tensors(node->output()->type()) &&
          !method.effects.host_scalars.contains(node->output()) && !node->output()->mustBeNone()) {
        constants.push_back(node->output());
      }
    });
    std::vector<std::pair<jit::Value*, jit::Value*>> hoisted;
    Insertions insertions;
    jit::Node* const top = graph.nodes().front();
    for (jit::Value* constant : constants) {
      const c10::IValue value = constants_.emplace_back(jit::toIValue(constant).value_or(c10::IValue()));
      const std::string name = name_of_constant(constants_.size() - 1);
      clone_.register_attribute(name, c10::unshapedType(constant->type()), copy_(value));
      jit::Node* read = graph.createGetAttr(graph.inputs()[0], name)->insertBefore(insertions.before(top));
      hoisted.emplace_back(constant, read->output());
      if (const DeviceId device = device_of(value);
          device != kNone<DeviceId> && !device_anchors_[device].registered && !is_in_file(value)) {
        anchors.settle(constant, device);
      }
    }
    insertions.finish();
    return hoisted;
  }

  const Path& anchor_of(DeviceId device) {
    if (device_anchors_[device].path.empty()) {
      device_anchors_[device].path = {fmt::format("_cleave_anchor_{}", index(device))};
      clone_.register_attribute(
          device_anchors_[device].path[0], c10::TensorType::get(),
          relocator_(constants_.emplace_back(at::empty({0})).toTensor(), layout_.devices[device]));
    }
    return device_anchors_[device].path;
  }

  void finish(const jit::Function& original, const MethodAnalysis& method) {
    // Given the graph, the pass builds an AliasDb, which is quadratic in the arguments of the stages.
    jit::EliminateDeadCode(method.program.graph->block());
    add_function(clone_, module_, original, method.program.graph);
  }

  struct Anchor {
    Path path;
    bool registered = false;  ///< It is a parameter or a buffer.
  };

  const jit::Module& module_;
  const Analysis& planned_;
  const Layout& layout_;
  Relocator relocator_;
  DeepCopy copy_;
  std::unordered_set<std::string> rebound_;
  std::unordered_set<std::string> registered_;  ///< The paths of the parameters and buffers that stay put.
  std::unordered_map<const c10::StorageImpl*, DeviceId> homes_;
  IdVector<DeviceId, Anchor> device_anchors_;
  std::vector<c10::IValue> constants_;  ///< Kept alive, as `copy_` and `relocator_` remember them by address.
  jit::Module clone_;
  jit::Function* fetch_ = nullptr;  ///< Null if no weight is offloaded.
};

}  // namespace

void mark_as_split(const jit::Module& module) {
  module.type()->addConstant(kSplitMark, true);
}

bool is_split(const c10::ClassType& type) {
  return type.hasConstant(kSplitMark) || std::ranges::any_of(type.containedTypes(), [](const c10::TypePtr& each) {
           return is_module(each) && each->kind() == c10::TypeKind::ClassType &&
                  is_split(each->expectRef<c10::ClassType>());
         });
}

jit::Module rewrite(const jit::Module& module, Analysis analysis, const Layout& layout, Relocation relocation) {
  if (module.find_method("__getstate__")) {
    fail(
        "cannot split a module that defines __getstate__: its saved state would lack the devices' anchors\n"
        "  wrap it in another module, and split that");
  }
  const Analysis consumed = std::move(analysis);
  return Rewriter(module, consumed, layout, relocation).run(consumed);
}

}  // namespace cleave
