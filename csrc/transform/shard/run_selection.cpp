// Chooses which of the operators that a cut reaches can form one run.
//
// No node outside a run may need one of its results and lead to another of its nodes, and no node inside may need a
// result whole, as attention does its keys. Where two operators conflict, the one nearer to the seed stays.

#include <algorithm>
#include <set>

#include "shard/editor.h"
#include "shard/run_finder.h"

namespace cleave::shard {

class RunFinder::Selection {
 public:
  Selection(const RunFinder& finder, const Spread& spread, std::size_t seed, std::size_t first, std::size_t last,
            std::size_t bound)
      : finder_(finder),
        timeline_(finder.timeline_),
        spread_(spread),
        seed_(seed),
        first_(first),
        last_(last),
        end_(last + 1) {
    for (std::size_t place = first; place <= last; ++place) {
      for (const std::vector<std::size_t>& users : node_at(place).users) {
        for (const std::size_t user : users) {
          if (finder.nodes_[user].trace && timeline_.place[user] <= bound) {
            end_ = std::max(end_, timeline_.place[user] + 1);
          }
        }
      }
    }
  }

  std::optional<Found> run() && {
    do {
      start();
      drop_what_must_come_before();
      drop_what_must_come_after();
      if (!is_in(seed_)) {
        return std::nullopt;
      }
      drop_idle_host_code();
    } while (ban_bad_borders());
    return to_found();
  }

 private:
  struct State {
    bool is_in = false;
    bool follows = false;  ///< It depends on an operator of the run.
    bool is_needed = false;
    bool is_early = false;
  };

  [[nodiscard]] const Node& node_at(std::size_t place) const { return finder_.nodes_[timeline_.order[place]]; }
  [[nodiscard]] bool is_within(std::size_t item) const {
    return timeline_.place[item] >= first_ && timeline_.place[item] < end_;
  }
  [[nodiscard]] bool is_in(std::size_t item) const {
    return is_within(item) && states_[timeline_.place[item] - first_].is_in;
  }
  [[nodiscard]] bool is_operator(std::size_t item) const { return is_in(item) && finder_.has_rule(item); }
  State& state(std::size_t item) { return is_within(item) ? states_[timeline_.place[item] - first_] : elsewhere_ = {}; }

  /// Whether `item` takes a result of `source` in another way than it is cut.
  [[nodiscard]] bool needs_whole(std::size_t item, std::size_t source) const {
    const Node& node = finder_.nodes_[item];
    if (!is_operator(source) || std::ranges::count(node.needed, source) > 0) {
      return is_operator(source);
    }
    for (std::size_t at = 0; at < node.sources.size(); ++at) {
      const std::optional<End>& end = node.sources[at];
      if (end && end->item == source) {
        const std::optional<Cut>& wanted = spread_.at(item).operands[at];
        const Cut& made = spread_.at(source).results[end->tensor];
        if (!wanted || wanted->dim != made.dim || !wanted->extent.is_same(made.extent) ||
            !wanted->outer.is_same(made.outer)) {
          return true;
        }
      }
    }
    return false;
  }

  void start() {
    states_.assign(end_ - first_, {});
    for (std::size_t place = first_; place < end_; ++place) {
      const std::size_t item = timeline_.order[place];
      state(item).is_in = node_at(place).trace || (place <= last_ && spread_.contains(item) && !banned_.contains(item));
    }
  }

  void drop_what_must_come_before() {
    for (std::size_t place = timeline_.place[seed_] + 1; place-- > first_;) {
      const std::size_t item = timeline_.order[place];
      State& own = state(item);
      own.is_in = own.is_in && !own.is_early;
      if (!own.is_needed && !own.is_early && !is_operator(item)) {
        continue;
      }
      for (const std::size_t source : timeline_.items[item].after) {
        state(source).is_needed = true;
        state(source).is_early |= !own.is_in || needs_whole(item, source);
      }
    }
  }

  void drop_what_must_come_after() {
    for (std::size_t place = first_; place < end_; ++place) {
      const std::size_t item = timeline_.order[place];
      State& own = state(item);
      for (const std::size_t source : timeline_.items[item].after) {
        const bool is_late = state(source).follows && !is_in(source);
        own.follows = own.follows || state(source).follows || is_operator(source);
        own.is_in = own.is_in && !is_late && !needs_whole(item, source);
      }
    }
  }

  /// Host code belongs to the run only if it lies between two of its operators, or asks for a shape of one.
  void drop_idle_host_code() {
    for (State& each : states_) {
      each.is_needed = false;
    }
    for (std::size_t place = end_; place-- > first_;) {
      const std::size_t item = timeline_.order[place];
      State& own = state(item);
      if (node_at(place).trace) {
        const bool asks =
            std::ranges::any_of(node_at(place).queried, [&](std::size_t each) { return is_operator(each); });
        own.is_in = own.is_in && own.follows && (own.is_needed || asks);
      }
      for (const std::size_t source : timeline_.items[item].after) {
        state(source).is_needed |= own.is_in;
      }
    }
  }

  /// Whether an operator's tensors from outside the run can be sliced as it needs them.
  [[nodiscard]] bool can_slice_inputs(std::size_t item) const {
    const Node& node = finder_.nodes_[item];
    const auto is_inner = [&](const std::optional<End>& source) { return source && is_in(source->item); };
    const Rule& rule = finder_.rule_at(item);
    // A plan records how many elements go together where a run starts, so that must not depend on the inputs' sizes.
    bool has_steady_groups = std::ranges::any_of(node.sources, is_inner);
    for (std::size_t at = 0; at < node.sources.size(); ++at) {
      const std::optional<Cut>& cut = spread_.at(item).operands[at];
      if (!cut || is_inner(node.sources[at])) {
        continue;
      }
      if (!cut->outer.is(1)) {
        return false;
      }
      const int factor = rule.operands[at].factors[cut->dim];
      has_steady_groups =
          has_steady_groups || cut->inner.is(1) || (factor != kWhole && rule.factors[factor].name == "head") ||
          fixed_contents(finder_.method_.program, rule.operands[at].slot.value(timeline_.items[item].node));
    }
    return has_steady_groups && (!node.is_in_place || is_inner(node.sources.front()));
  }

  /// The result whose memory another has, if the run makes it and the other has all its elements.
  [[nodiscard]] const jit::Value* base_of(End end) const {
    const auto elements = [&](End each) { return product(finder_.rule_at(each.item).results[each.tensor].shape); };
    while (const std::optional<std::size_t> viewed = finder_.nodes_[end.item].viewed) {
      const std::optional<End>& source = finder_.nodes_[end.item].sources[*viewed];
      if (!source || !is_in(source->item) || !elements(*source).is_same(elements(end))) {
        return nullptr;
      }
      end = *source;
    }
    return finder_.rule_at(end.item).results[end.tensor].value;
  }

  [[nodiscard]] bool leaves(End end) const {
    return !std::ranges::all_of(finder_.nodes_[end.item].users[end.tensor],
                                [&](std::size_t user) { return is_in(user); });
  }

  /// Bans the operators whose inputs cannot be sliced, or whose results cannot be put together. Returns whether any.
  bool ban_bad_borders() {
    const std::size_t before = banned_.size();
    std::set<const jit::Value*> bases{nullptr};
    for (std::size_t place = first_; place <= last_; ++place) {
      const std::size_t item = timeline_.order[place];
      if (!is_operator(item)) {
        continue;
      }
      bool is_good = can_slice_inputs(item);
      for (std::size_t at = 0; at < node_at(place).users.size(); ++at) {
        if (leaves({item, at})) {
          is_good = is_good && spread_.at(item).results[at].outer.is(1) && bases.insert(base_of({item, at})).second;
        }
      }
      if (!is_good) {
        banned_.insert(item);
      }
    }
    return banned_.size() > before;
  }

  std::optional<Found> to_found() {
    Found found;
    std::vector<jit::Value*> outputs;
    std::vector<std::size_t> trailing;
    for (std::size_t place = first_; place < end_; ++place) {
      const std::size_t item = timeline_.order[place];
      if (!is_in(item)) {
        if (state(item).follows) {
          trailing.push_back(item);
        }
        continue;
      }
      found.members.push_back(item);
      found.later.insert(found.later.end(), trailing.begin(), trailing.end());
      trailing.clear();
      if (!is_operator(item)) {
        continue;
      }
      const Rule& rule = finder_.rule_at(item);
      if (!found.run.add(timeline_.items[item].node, rule, finder_.marks_of(item, spread_.at(item), found.members))) {
        return std::nullopt;
      }
      found.item_of_step.push_back(item);
      found.result_bytes.push_back(node_at(place).result_bytes);
      for (std::size_t at = 0; at < rule.results.size(); ++at) {
        if (leaves({item, at})) {
          outputs.push_back(rule.results[at].value);
        }
      }
    }
    return found.run.finish(outputs) && found.run.holds.is(1) ? std::optional(std::move(found)) : std::nullopt;
  }

  const RunFinder& finder_;
  const Timeline& timeline_;
  const Spread& spread_;
  std::size_t seed_;
  std::size_t first_;
  std::size_t last_;
  std::size_t end_;  ///< Past the last host code that may belong to the run.
  std::vector<State> states_;
  State elsewhere_;
  std::set<std::size_t> banned_;
};

std::optional<RunFinder::Found> RunFinder::find(const Spread& spread, std::size_t seed, std::size_t first,
                                                std::size_t last, std::size_t bound) const {
  return Selection(*this, spread, seed, first, last, bound).run();
}

}  // namespace cleave::shard
