#include "transform/fuse/layers.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <ranges>

#include "transform/fuse/kept.h"
#include "transform/fuse/layer_sizes.h"

namespace cleave {
namespace {

using layers::LayerKind;
constexpr std::size_t kLongestLayer = 16;

class LayerFinder {
 public:
  LayerFinder(const Analysis& analysis, const MethodAnalysis& method, const Model& sized, const Permits& permits,
              Members& members)
      : analysis_(analysis), method_(method), sized_(sized), permits_(permits), members_(members) {}

  void run() && {
    std::vector<jit::Node*> starts;
    for (jit::Node* node : method_.effects.order) {
      const TaskId id = analysis_.task_of.at(node);
      const std::optional<Recipe::Operation> operation =
          is_free(id) ? as_operation_of_a_group(method_, node) : std::nullopt;
      const std::optional<LayerKind> kind = operation ? layers::kind_of_layer(*operation) : std::nullopt;
      const bool follows_convolution =
          std::ranges::any_of(analysis_.graph.tasks[id].inputs, [&](TaskId each) { return images_.contains(each); });
      const bool needs_images = kind == LayerKind::kBatchNorm || layers::keeps_layouts(kind);
      const bool starts_one = kind && (follows_convolution || !needs_images) && suits_example(node, *operation, *kind);
      if (starts_one) {
        starts.push_back(node);
      }
      const bool passes_images = operation && follows_convolution && is_elementwise(id) && is_like_its_images(id);
      if (passes_images) {
        make_worth_a_group(id);
      }
      if (passes_images || (starts_one && (needs_images || kind == LayerKind::kConvolution))) {
        images_.insert(id);
      }
    }
    // Of two layers whose results are added, only the later can take the sum into its chain. A layer that is part of an
    // earlier one's head, such as a batch norm, is taken over by that.
    for (jit::Node* start : std::views::reverse(starts)) {
      claim(longest_layer(start));
    }
    mark();
  }

 private:
  [[nodiscard]] const Signature& signature_of(TaskId id) const { return *sized_.signatures[id].begin(); }
  [[nodiscard]] bool has_role(TaskId id, Member::Role role) const {
    const std::optional<Member>& member = members_[id];
    return member && member->role == role;
  }
  [[nodiscard]] bool is_elementwise(TaskId id) const { return has_role(id, Member::Role::kElementwise); }

  /// Whether a task's result has the rank of an image that it takes.
  [[nodiscard]] bool is_like_its_images(TaskId id) const {
    const auto rank_of = [&](TaskId each) { return signature_of(each).second[0].sizes.size(); };
    return rank_of(id) > 2 && std::ranges::any_of(analysis_.graph.tasks[id].inputs, [&](TaskId each) {
             return images_.contains(each) && rank_of(each) == rank_of(id);
           });
  }

  [[nodiscard]] bool is_free(TaskId id) const {
    return permits_[id].may_fuse && permits_[id].may_pack && !sized_.signatures[id].empty() &&
           !signature_of(id).first.empty() && !signature_of(id).second.empty() && !has_role(id, Member::Role::kKept);
  }

  [[nodiscard]] bool is_lasting(const jit::Value* value) const {
    if (value->node()->kind() == prim::ListUnpack) {  // A recurrent layer's list of weights.
      return method_.program.attributes.contains(value->node()->input());
    }
    const auto maker = analysis_.task_of.find(value->node());
    if (maker != analysis_.task_of.end()) {
      return has_role(maker->second, Member::Role::kKept);
    }
    if (is_argument_list(value->node())) {
      return std::ranges::all_of(value->node()->inputs(), [&](const jit::Value* each) { return is_lasting(each); });
    }
    return is_unwritten_weight(method_, value);
  }

  [[nodiscard]] std::vector<jit::Value*> packed_inputs(jit::Node* node, const Recipe::Operation& operation) const {
    const std::vector<TensorInfo>& inputs = signature_of(analysis_.task_of.at(node)).first;
    const bool is_on_a_matrix = operation.name() == "matmul" && inputs.back().sizes.size() == 2;
    return c10::fmap(is_on_a_matrix ? std::vector<std::size_t>{1} : layers::packed_operands(operation),
                     [&](std::size_t at) { return node->input(at); });
  }

  /// Whether the layer's kernel would take the example. Otherwise its group would only hide its chain from fusion.
  [[nodiscard]] bool suits_example(jit::Node* node, const Recipe::Operation& operation, LayerKind kind) const {
    const Signature& signature = signature_of(analysis_.task_of.at(node));
    const TensorInfo& first = signature.first.front();
    const std::vector<jit::Value*> weights = packed_inputs(node, operation);
    if ((first.dtype != "float32" && first.dtype != "bfloat16") ||
        !std::ranges::all_of(weights, [&](const jit::Value* each) { return is_lasting(each); })) {
      return false;
    }
    if (kind == LayerKind::kBatchedProduct && weights.empty()) {
      const auto batch_of = [](const TensorInfo& each) {
        return c10::IntArrayRef(each.sizes).slice(0, std::max<std::size_t>(each.sizes.size(), 2) - 2);
      };
      return !batch_of(first).empty() && batch_of(first) == batch_of(signature.first.back());
    }
    if (kind == LayerKind::kLookup) {
      return first.dtype == "float32" && first.sizes.size() == 2 &&
             c10::multiply_integers(signature.first.at(1).sizes) * first.sizes[1] <= layers::kLargestLookup;
    }
    return kind != LayerKind::kConvolution || convolution_in(operation, signature);
  }

  /// The earliest node outside `nodes` that reads one of their results, if it can run right after them.
  [[nodiscard]] jit::Node* next_after(const std::vector<jit::Node*>& nodes) const {
    TaskId next = kNone<TaskId>;
    for (const jit::Node* node : nodes) {
      for (const jit::Use& use : node->output()->uses()) {
        const auto reader = analysis_.task_of.find(reader_of(use));
        if (reader != analysis_.task_of.end() && std::ranges::count(nodes, reader->first) == 0) {
          next = std::min(next, reader->second);
        }
      }
    }
    const TaskId start = analysis_.task_of.at(nodes.front());
    if (next == kNone<TaskId> || !is_free(next) ||
        permits_[next].constraint_class != permits_[start].constraint_class ||
        analysis_.nodes[next]->owningBlock() != nodes.front()->owningBlock() ||
        analysis_.nodes[next]->outputs().size() != 1 || !as_operation_of_a_group(method_, analysis_.nodes[next])) {
      return nullptr;
    }
    const Task& task = analysis_.graph.tasks[next];
    const auto is_no_obstacle = [&](TaskId earlier) {
      return earlier < start || std::ranges::count(task.inputs, earlier) > 0 ||
             std::ranges::count(nodes, analysis_.nodes[earlier]) > 0;
    };
    return std::ranges::all_of(task.after, is_no_obstacle) ? analysis_.nodes[next] : nullptr;
  }

  /// Whether a layer may have these nodes: its chain is elementwise, keeps its shape and dtype, and belongs to no other
  /// layer, unless it takes all of that.
  [[nodiscard]] bool may_have(const std::vector<jit::Node*>& nodes, const layers::Layer& layer) const {
    const TensorInfo& sums = signature_of(analysis_.task_of.at(nodes[layer.head - 1])).second[0];
    for (std::size_t at = 1; at < nodes.size(); ++at) {
      const TaskId id = analysis_.task_of.at(nodes[at]);
      const TensorInfo& own = signature_of(id).second[0];
      const auto owner = owners_.find(id);
      if (owner != owners_.end() &&
          !std::ranges::all_of(layers_.at(owner->second),
                               [&](jit::Node* each) { return std::ranges::count(nodes, each) > 0; }) &&
          layer.kind != LayerKind::kWrittenAttention) {
        return false;
      }
      if (at >= layer.head &&
          (!is_elementwise(id) || own.sizes != sums.sizes || (at + 1 == nodes.size() && own.dtype != sums.dtype))) {
        return false;
      }
    }
    return true;
  }

  [[nodiscard]] std::vector<jit::Node*> longest_layer(jit::Node* start) const {
    std::vector<jit::Node*> longest;
    std::vector<jit::Node*> nodes;
    for (jit::Node* next = start; next != nullptr && nodes.size() < kLongestLayer;
         next = start->outputs().size() == 1 ? next_after(nodes) : nullptr) {
      nodes.push_back(next);
      if (const std::optional<layers::Layer> layer = layers::match_layer(call_of(nodes).recipe);
          layer && may_have(nodes, *layer)) {
        longest = nodes;
      }
    }
    return longest;
  }

  void claim(const std::vector<jit::Node*>& nodes) {
    for (const jit::Node* node : nodes) {
      if (const auto owner = owners_.find(analysis_.task_of.at(node)); owner != owners_.end()) {
        const auto taken_over = layers_.extract(owner->second);
        for (const jit::Node* freed : taken_over.mapped()) {
          owners_.erase(analysis_.task_of.at(freed));
        }
      }
    }
    for (const jit::Node* node : nodes) {
      owners_[analysis_.task_of.at(node)] = analysis_.task_of.at(nodes.front());
    }
    if (!nodes.empty()) {
      layers_[analysis_.task_of.at(nodes.front())] = nodes;
    }
  }

  void make_worth_a_group(TaskId id) {
    if (std::optional<Member>& member = members_[id]) {
      member->is_worth_a_group = true;
    }
  }

  void mark() {
    for (const auto& [start, nodes] : layers_) {
      for (const jit::Node* node : nodes) {
        members_[analysis_.task_of.at(node)] = Member{Member::Role::kLayer, true, start};
      }
      // A packed copy hangs on its weight, so a view of a weight must be the same tensor on every call.
      for (const jit::Value* weight : packed_inputs(nodes.front(), call_of(nodes).recipe.operations.front())) {
        if (const auto maker = analysis_.task_of.find(weight->node()); maker != analysis_.task_of.end()) {
          make_worth_a_group(maker->second);
        }
      }
    }
  }

  const Analysis& analysis_;
  const MethodAnalysis& method_;
  const Model& sized_;
  const Permits& permits_;
  Members& members_;
  std::set<TaskId> images_;                           ///< The tasks whose results may be turned.
  std::map<TaskId, std::vector<jit::Node*>> layers_;  ///< By their first tasks.
  std::map<TaskId, TaskId> owners_;                   ///< The first task of each task's layer.
};

}  // namespace

void mark_layers(const Analysis& analysis, const MethodAnalysis& method, const Model& sized, const Permits& permits,
                 Members& members) {
  LayerFinder(analysis, method, sized, permits, members).run();
}

}  // namespace cleave
