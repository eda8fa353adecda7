#include "cost/bounds/subset_diagram.h"

#include <algorithm>
#include <bit>
#include <ranges>

namespace cleave {
namespace {

constexpr float kNoPath = std::numeric_limits<float>::infinity();

/// A bit for each tensor that is on the device, and for each group whose nodes are.
using State = std::uint64_t;

/// Gives tensors and groups a bit of the state from the first node that touches them to the last.
class StateBits {
 public:
  explicit StateBits(std::size_t items) : bit_of_(items, kUnopened) {}

  /// The item's bit, or 0 if it is dropped. `worth` is what dropping it would hide.
  State open(std::size_t item, Seconds worth) {
    if (bit_of_[item] == kUnopened) {
      const auto bit = static_cast<std::size_t>(std::countr_one(used_));
      bit_of_[item] = bit;
      if (bit < kBits) {
        used_ |= State{1} << bit;
        owners_[bit] = {worth, item};
      }
    }
    return bit_of_[item] < kBits ? State{1} << bit_of_[item] : 0;
  }

  void close(std::size_t item) {
    used_ &= ~open(item, 0);
    bit_of_[item] = kBits;
  }

  /// Closes the item of least worth among those with a bit in `among`.
  void drop_cheapest(State among) {
    std::pair<Seconds, std::size_t> cheapest{kForever, SIZE_MAX};
    for (; among != 0; among &= among - 1) {
      cheapest = std::min(cheapest, owners_[std::countr_zero(among)]);
    }
    close(cheapest.second);
  }

  [[nodiscard]] State used() const { return used_; }

 private:
  static constexpr std::size_t kBits = 64;
  static constexpr std::size_t kUnopened = kBits + 1;

  std::vector<std::size_t> bit_of_;
  std::array<std::pair<Seconds, std::size_t>, kBits> owners_{};
  State used_ = 0;
};

/// What taking or skipping one node does to a state.
struct Choice {
  struct Touch {
    State bit;
    Seconds transfer;  ///< Zero for the maker.
  };

  bool may_take = true;
  Seconds time = 0;
  std::vector<Touch> touches{};
  State group = 0;
  bool follows_group = false;  ///< An earlier node of its group has decided for it.

  [[nodiscard]] std::pair<State, Seconds> take(State state) const {
    Seconds cost = time;
    for (const Touch& touch : touches) {
      cost += (state & touch.bit) == 0 ? touch.transfer : 0;
      state |= touch.bit;
    }
    return {state | group, cost};
  }
};

Choice choice_at(const Problem& problem, DeviceId device, const LinkCost& link_cost, NodeId node, StateBits& bits) {
  Choice choice{problem.allows(node, device) && problem.nodes[node].least.total() <= problem.devices[device].capacity,
                problem.time(node, device)};
  for (const TensorId id : problem.touched[node]) {
    const Problem::Tensor& tensor = problem.tensors[id];
    const bool is_free = tensor.maker == kNone<NodeId> && device == problem.caller;
    const Seconds transfer = is_free ? 0 : tensor.time(link_cost);
    const bool is_carried = tensor.maker != kNone<NodeId> && node < tensor.maker;
    if (const State bit = transfer > 0 && !is_carried ? bits.open(index(id), transfer) : 0) {
      choice.touches.push_back({bit, tensor.maker == node ? 0 : transfer});
    }
  }
  if (const GroupId group = problem.nodes[node].group; group != kNone<GroupId>) {
    choice.group = bits.open(problem.tensors.size() + index(group), kLongestTime);
    choice.follows_group = choice.group != 0 && node != problem.groups[group].front();
  }
  return choice;
}

void close_after(const Problem& problem, NodeId node, StateBits& bits) {
  for (const TensorId id : problem.touched[node]) {
    if (node >= std::ranges::max(problem.readers[id])) {
      bits.close(index(id));
    }
  }
  if (const GroupId group = problem.nodes[node].group;
      group != kNone<GroupId> && node == problem.groups[group].back()) {
    bits.close(problem.tensors.size() + index(group));
  }
}

}  // namespace

SubsetDiagram::SubsetDiagram(const Problem& problem, DeviceId device, std::size_t most_states) {
  const LinkCost link_cost = problem.cheapest_link(device);
  StateBits bits(problem.tensors.size() + problem.groups.size());
  std::vector<State> layer{0};
  std::vector<Arc> arcs;
  std::vector<State> ends;  // Of each arc.
  for (const NodeId node : problem.nodes.ids()) {
    const Choice choice = choice_at(problem, device, link_cost, node, bits);
    arcs.clear();
    ends.clear();
    auto from = static_cast<std::uint32_t>(states_ - layer.size());
    for (const State state : layer) {
      const bool group_is_here = (state & choice.group) != 0;
      if (!choice.follows_group || !group_is_here) {
        arcs.push_back({from, 0, 0, false});
        ends.push_back(state);
      }
      if (choice.may_take && (!choice.follows_group || group_is_here)) {
        const auto [end, cost] = choice.take(state);
        arcs.push_back({from, 0, static_cast<float>(cost), true});
        ends.push_back(end);
      }
      ++from;
    }
    close_after(problem, node, bits);
    while (true) {
      layer.clear();
      State varying = 0;
      for (State& end : ends) {
        end &= bits.used();
        varying |= end;
        layer.push_back(end);
      }
      std::ranges::sort(layer);
      layer.erase(std::unique(layer.begin(), layer.end()), layer.end());
      if (layer.size() <= most_states) {
        break;
      }
      bits.drop_cheapest(varying);
    }
    for (std::size_t at = 0; at < arcs.size(); ++at) {
      arcs[at].to = states_ + static_cast<std::uint32_t>(std::ranges::lower_bound(layer, ends[at]) - layer.begin());
    }
    states_ += static_cast<std::uint32_t>(layer.size());
    arcs_.add_row(arcs);
  }
}

std::span<const float> SubsetDiagram::collect(const IdVector<NodeId, int>& prizes, int most) {
  width_ = static_cast<std::size_t>(most) + 1;
  table_.assign(states_ * width_, kNoPath);
  table_[0] = 0;
  for (const NodeId node : arcs_.ids()) {
    for (const Arc& arc : arcs_[node]) {
      const float* from = &table_[arc.from * width_];
      float* to = &table_[arc.to * width_];
      const float cost = arc.cost;
      const std::size_t prize = arc.takes ? std::min(static_cast<std::size_t>(prizes[node]), width_) : 0;
      for (std::size_t amount = 0; amount < prize; ++amount) {
        to[amount] = std::min(to[amount], from[0] + cost);
      }
      for (std::size_t amount = prize; amount < width_; ++amount) {
        to[amount] = std::min(to[amount], from[amount - prize] + cost);
      }
    }
  }
  return std::span(table_).last(width_);
}

std::vector<NodeId> SubsetDiagram::cheapest_set(const IdVector<NodeId, int>& prizes, int amount) const {
  std::vector<NodeId> taken;
  std::uint32_t state = states_ - 1;
  for (std::size_t at = arcs_.size(); at-- > 0;) {
    const auto node = static_cast<NodeId>(at);
    const auto cost_by = [&](const Arc& arc) {
      return arc.to == state ? cost_at(arc.from, amount - (arc.takes ? prizes[node] : 0)) + arc.cost : kNoPath;
    };
    const Arc arc = std::ranges::min(arcs_[node], {}, cost_by);
    if (arc.takes) {
      taken.push_back(node);
      amount -= prizes[node];
    }
    state = arc.from;
  }
  return taken;
}

}  // namespace cleave
