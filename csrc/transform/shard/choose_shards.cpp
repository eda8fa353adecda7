#include <algorithm>
#include <ranges>
#include <set>

#include "ir/clone_module.h"
#include "ir/node_kinds.h"
#include "ir/values.h"
#include "shard/choose.h"
#include "shard/decompositions.h"
#include "shard/shards.h"
#include "shard/weight_uses.h"

namespace cleave::shard {
namespace {

constexpr std::int64_t kMostShardsChosen = 256;

/// What each task needs beside its weights. On a device that streams, that is all that is live.
IdVector<TaskId, Bytes> working_memory(const Analysis& analysis, const TaskGraph& sized, bool counts_all_live) {
  IdVector<TaskId, Bytes> working;
  for (const TaskMemory& need : memory_alone(sized)) {
    working.add(need.activations());
  }
  for (std::size_t method = 0; counts_all_live && method < analysis.methods.size(); ++method) {
    const Timeline timeline(analysis, analysis.methods[method], sized);
    for (std::size_t at = 0; at < timeline.items.size(); ++at) {
      for (const TaskId task : sized.subtree(timeline.items[at].task)) {
        working[task] = std::max(working[task], timeline.needed[at]);
      }
    }
  }
  return working;
}

/// A signature leaves out nested tensors, which a layer's fast path takes and the simpler operators do not.
bool makes_plain_tensors(const std::set<Signature>& signatures) {
  return !signatures.empty() &&
         std::ranges::none_of(signatures, [](const Signature& each) { return each.second.empty(); });
}

class ShardChooser {
 public:
  ShardChooser(const Analysis& analysis, const TaskGraph& sized, bool may_split_sums)
      : analysis_(analysis),
        sized_(sized),
        may_split_sums_(may_split_sums),
        names_(weight_names(sized)),
        tensors_(weight_tensors(analysis)) {
    const Program& first = analysis.methods.front().program;
    module_ = first.attributes.at(first.graph->inputs()[0]).value.toModule();
    for (jit::Function* function : functions_of(module_)) {
      if (std::ranges::count(analysis.methods, function->name(),
                             [](const auto& each) { return each.program.method; }) == 0) {
        others_.push_back(analyze({prepare(module_, *function)}, {}));
      }
    }
    rebound_ = rebound_attributes(module_);
  }

  void add(WeightId id, std::int64_t pieces) {
    const at::Tensor weight = index(id) < tensors_.size() ? tensors_[id] : at::Tensor();
    std::string obstacle = "it is no tensor of its own, or the model may replace it";
    std::optional<Option> best;
    for (std::int64_t dim = 0; weight.defined() && dim < weight.dim() && (dim > 0 || stands_alone(weight)); ++dim) {
      const Option option = option_for(id, weight, dim, pieces);
      if (dim == 0 || option.splits_a_sum) {
        obstacle = option.obstacle;
      }
      if (option.obstacle.empty() && (!best || option.drawbacks < best->drawbacks)) {
        best = option;
      }
    }
    if (best) {
      result.shards.push_back(best->sharding);
      claimed_.merge(best->nodes);
    } else {
      result.obstacles.push_back(fmt::format("{} cannot be sharded: {}", names_[id], obstacle));
    }
  }

  ChosenShards result;

 private:
  struct Option {
    Plan::Sharding sharding;
    std::string obstacle{};
    bool splits_a_sum = false;
    std::set<const jit::Node*> nodes{};
    std::array<bool, 4> drawbacks{};  ///< The gravest first.
  };

  /// Whether all that the module has on the weight's storage is that very tensor, in attributes that stay.
  [[nodiscard]] bool stands_alone(const at::Tensor& weight) const {
    const auto attributes = module_.named_attributes();
    for (const jit::NameValue& each : attributes) {
      if (!each.value.isModule() && holds_storage_of(each.value, weight) &&
          (!each.value.isTensor() || !is_same_view(each.value.toTensor(), weight) ||
           rebound_.contains(each.name.substr(each.name.rfind('.') + 1)))) {
        return false;
      }
    }
    return true;
  }

  [[nodiscard]] Option option_for(WeightId id, const at::Tensor& weight, std::int64_t dim, std::int64_t pieces) const {
    Option option{{names_[id], dim, std::min(pieces, weight.size(dim))}};
    bool gathers_bags = false;
    const auto add_method = [&](const Analysis& analysis, const MethodAnalysis& method) {
      const WeightUses uses = find_uses(method, weight, dim);
      const jit::Node* obstacle = uses.obstacle;
      for (const WeightLink& link : std::views::join(uses.readers)) {
        option.nodes.insert(link.node);
        obstacle = claimed_.contains(link.node) ? link.node : obstacle;
      }
      option.splits_a_sum |= uses.splits_a_sum() && obstacle == nullptr;
      if (obstacle != nullptr) {
        const auto task = analysis.task_of.find(obstacle);
        option.obstacle = task == analysis.task_of.end()
                              ? method.program.method + " hands it on whole"
                              : fmt::format("no rule cuts it for {}", analysis.graph.tasks[task->second].name);
      }
      for (std::size_t at = 0; &analysis == &analysis_ && at < uses.readers.size(); ++at) {
        const WeightLink& reader = uses.readers[at].back();
        const bool is_lookup = short_name(reader.node).find("embedding") != std::string_view::npos;
        gathers_bags |= reader.cut().kind == Factor::Kind::kLookup && reader.node->kind() != aten::embedding;
        const char* const sums = reader.cut().kind == Factor::Kind::kSummed ? "split sums" : "same sums";
        option.sharding.readers.push_back({sized_.tasks[analysis.task_of.at(reader.node)].name,
                                           std::string(reader.cut().name), is_lookup ? "same bits" : sums});
      }
    };
    for (const MethodAnalysis& method : analysis_.methods) {
      add_method(analysis_, method);
    }
    for (const Analysis& other : others_) {
      add_method(other, other.methods.front());
    }
    if (option.obstacle.empty() && option.splits_a_sum && !may_split_sums_) {
      option.obstacle = "that would split a sum, which takes shard set to any";
    } else if (option.obstacle.empty() && (option.sharding.pieces < 2 || option.sharding.readers.empty())) {
      option.obstacle = "no rule cuts a dimension of it that is larger than 1";
    }
    // Shards by rows come straight from a file. But a bag then gathers all its rows before it sums them.
    option.drawbacks = {option.sharding.pieces < pieces, option.splits_a_sum,
                        gathers_bags && !sized_.weights[id].is_mapped, !has_dense_shards(weight, dim)};
    return option;
  }

  const Analysis& analysis_;
  const TaskGraph& sized_;
  bool may_split_sums_;
  IdVector<WeightId, std::string> names_;
  IdVector<WeightId, at::Tensor> tensors_;
  jit::Module module_;
  std::vector<Analysis> others_;  ///< The root's methods that are not planned. They must go on working.
  std::unordered_set<std::string> rebound_;
  std::set<const jit::Node*> claimed_;
};

}  // namespace

std::vector<std::string> choose_decompositions(const Analysis& analysis, const PlanRequest& request, const Room& room) {
  const TaskGraph& sized = request.model.graph;
  const IdVector<TaskId, TaskMemory> needs = memory_alone(sized);
  const IdVector<TaskId, Bytes> working = working_memory(analysis, sized, /*counts_all_live=*/true);
  std::vector<std::string> names;
  for (const MethodAnalysis& method : analysis.methods) {
    for (jit::Node* node : method.effects.order) {
      const TaskId id = analysis.task_of.at(node);
      if (room.is_for(sized.tasks[id]) && working[id] > room.beside(needs[id].weights) &&
          can_be_decomposed(method, node) && makes_plain_tensors(request.model.signatures[id])) {
        names.push_back(sized.tasks[id].name);
      }
    }
  }
  return names;
}

IdVector<WeightId, std::int64_t> shards_needed(const Analysis& analysis, const PlanRequest& request, const Room& room) {
  const TaskGraph& sized = request.model.graph;
  const IdVector<TaskId, Bytes> working = working_memory(analysis, sized, room.streams);
  IdVector<WeightId, std::int64_t> pieces(sized.weights.size(), 1);
  for (const Step& step : sized.steps) {
    for (const Use& use : step.uses) {
      const WeightId id = sized.values[sized.owner_of(use.value)].weight;
      if (id != kNone<WeightId> && use.kind == Use::Kind::kRead && !sized.weights[id].is_cache &&
          room.is_for(sized.tasks[step.task])) {
        // Activations that take more than half of the room are left to chunks.
        const Bytes left = std::max<Bytes>(room.total - std::min(working[step.task], room.total / 2), 1);
        pieces[id] =
            std::clamp<std::int64_t>((sized.weights[id].bytes + left - 1) / left, pieces[id], kMostShardsChosen);
      }
    }
  }
  return pieces;
}

ChosenShards choose_shards(const Analysis& analysis, const TaskGraph& sized,
                           const IdVector<WeightId, std::int64_t>& pieces, bool may_split_sums) {
  if (std::ranges::none_of(pieces, [](std::int64_t count) { return count > 1; })) {
    return {};
  }
  ShardChooser chooser(analysis, sized, may_split_sums);
  for (const WeightId id : pieces.ids()) {
    if (pieces[id] > 1) {
      chooser.add(id, pieces[id]);
    }
  }
  return std::move(chooser.result);
}

}  // namespace cleave::shard
