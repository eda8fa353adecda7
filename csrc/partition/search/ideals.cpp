#include <algorithm>
#include <ranges>

#include "cost/bounds/knapsack.h"
#include "cost/device_uses.h"
#include "partition/search/search.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

constexpr std::size_t kMostNodes = 4096;
constexpr std::size_t kMostWords = 4'000'000;  // Limits both the ideals' bit sets and the table's cells.

using Word = std::uint64_t;
using Bits = std::span<const Word>;

bool has(Bits bits, NodeId node) {
  return ((bits[index(node) / 64] >> (index(node) % 64)) & 1U) != 0;
}

/// All ideals of a graph (sets that hold every predecessor of their nodes), each with its totals and outgoing tensors.
class Ideals {
 public:
  struct Ideal {
    double work = 0;  ///< The sum of its nodes' times on their fastest devices.
    Bytes size = 0;
    std::uint32_t count = 0;
    std::uint32_t slot = 0;
  };

  Ideals(const Problem& problem, const DeviceKinds& kinds)
      : problem_(problem), kinds_(kinds), words_((problem.nodes.size() + 63) / 64) {}

  /// False if there are more than `most`. Each ideal is made once, from itself without its last node.
  bool enumerate(std::size_t most) {
    all_.push_back({});
    bits_.resize(words_);
    sums_.resize(2 * kinds_.size());
    leaving_.add_row({});
    Rows<std::size_t, NodeId> extensions;
    std::vector<NodeId> next;
    for (const NodeId node : problem_.nodes.ids()) {
      if (problem_.before[node].empty()) {
        next.push_back(node);
      }
    }
    extensions.add_row(next);
    for (std::size_t parent = 0; parent < all_.size(); ++parent) {
      const std::vector<NodeId> ready(extensions[parent].begin(), extensions[parent].end());
      for (const NodeId node : ready) {
        if (all_.size() >= most || extensions.total() + leaving_.total() > 4 * kMostWords) {
          return false;
        }
        add(parent, node);
        next.clear();
        std::ranges::copy_if(ready, std::back_inserter(next), [&](NodeId other) { return other > node; });
        std::ranges::copy_if(problem_.after[node], std::back_inserter(next),
                             [&](NodeId later) { return holds_all(all_.back(), problem_.before[later]); });
        extensions.add_row(next);
      }
    }
    std::ranges::sort(all_, {}, [](const Ideal& each) { return std::tuple(each.work, each.count, each.slot); });
    return true;
  }

  /// Sorted by work, so that each ideal comes before all its supersets.
  [[nodiscard]] const std::vector<Ideal>& all() const { return all_; }
  [[nodiscard]] Bits bits(const Ideal& ideal) const { return {&bits_[ideal.slot * words_], words_}; }
  [[nodiscard]] std::span<const TensorId> leaving(const Ideal& ideal) const { return leaving_[ideal.slot]; }
  [[nodiscard]] Seconds time(const Ideal& ideal, std::size_t kind) const { return sums_[at(ideal, kind)]; }
  [[nodiscard]] double barred(const Ideal& ideal, std::size_t kind) const { return sums_[at(ideal, kind) + 1]; }

  [[nodiscard]] bool holds(const Ideal& outer, const Ideal& inner) const {
    return std::ranges::equal(bits(inner), bits(outer), [](Word a, Word b) { return (a & ~b) == 0; });
  }

 private:
  [[nodiscard]] std::size_t at(const Ideal& ideal, std::size_t kind) const {
    return 2 * ((ideal.slot * kinds_.size()) + kind);
  }

  [[nodiscard]] bool holds_all(const Ideal& ideal, std::span<const NodeId> nodes) const {
    return std::ranges::all_of(nodes, [&](NodeId node) { return has(bits(ideal), node); });
  }

  void add(std::size_t parent, NodeId node) {
    const Ideal from = all_[parent];
    all_.push_back({from.work + problem_.time(node, problem_.fastest(node)),
                    from.size + problem_.nodes[node].least.size, from.count + 1,
                    static_cast<std::uint32_t>(all_.size())});
    for (std::size_t word = 0; word < words_; ++word) {
      bits_.push_back(bits(from)[word] | (word == index(node) / 64 ? Word{1} << (index(node) % 64) : 0));
    }
    for (std::size_t kind = 0; kind < kinds_.size(); ++kind) {
      sums_.push_back(time(from, kind) + problem_.time(node, kinds_[kind].front()));
      sums_.push_back(barred(from, kind) + (problem_.allows(node, kinds_[kind].front()) ? 0 : 1));
    }
    row_.assign(leaving(from).begin(), leaving(from).end());
    std::ranges::copy_if(problem_.touched[node], std::back_inserter(row_),
                         [&](TensorId tensor) { return problem_.tensors[tensor].maker == node; });
    std::erase_if(row_, [&](TensorId tensor) { return holds_all(all_.back(), problem_.readers[tensor]); });
    leaving_.add_row(row_);
  }

  const Problem& problem_;
  const DeviceKinds& kinds_;
  std::size_t words_;
  std::vector<Ideal> all_;
  std::vector<Word> bits_;
  std::vector<double> sums_;
  Rows<std::size_t, TensorId> leaving_;
  std::vector<TensorId> row_;
};

class IdealProgram {
 public:
  IdealProgram(const Problem& problem, const DeviceKinds& kinds, const DeviceUses& uses, const Ideals& ideals,
               Seconds known)
      : problem_(problem),
        kinds_(kinds),
        uses_(uses),
        ideals_(ideals),
        known_(known),
        table_(ideals.all().size() * uses.states),
        left_(uses.states) {
    for (const std::vector<DeviceId>& kind : kinds) {
      std::vector<Item> items;
      for (const NodeId node : problem.nodes.ids()) {
        if (problem.allows(node, kind.front())) {
          items.push_back({problem.time(node, problem.fastest(node)), problem.time(node, kind.front())});
        }
      }
      most_work_.push_back(fractional_knapsack(std::move(items), known) + (1e-9 * ideals.all().back().work));
    }
    for (std::size_t state = uses.states; state-- > 0;) {
      for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
        for (const DeviceUses::Transition& transition : uses.transitions[kind]) {
          if (transition.from == state) {
            left_[state] = most_work_[kind] + left_[transition.to];
          }
        }
      }
    }
  }

  ExactResult run(std::size_t budget) {
    cell(0, 0).value = 0;
    for (std::size_t from = 0; from + 1 < ideals_.all().size(); ++from) {
      for (std::size_t kind = 0; kind < kinds_.size(); ++kind) {
        for (const DeviceUses::Transition& transition : uses_.transitions[kind]) {
          if (cell(from, transition.from).value < kForever) {
            check_interrupt();
            extend(from, kind, transition);
          }
        }
      }
      if (steps_ > budget) {
        return {};
      }
    }
    const Cell* last = &cell(ideals_.all().size() - 1, 0);
    for (std::size_t state = 1; state < uses_.states; ++state) {
      const Cell& other = cell(ideals_.all().size() - 1, state);
      if (other.value < last->value) {
        last = &other;
      }
    }
    return last->value == kForever ? ExactResult{{}, known_} : ExactResult{trace_back(last), last->value};
  }

 private:
  using Ideal = Ideals::Ideal;

  struct Cell {
    Seconds value = kForever;
    std::size_t from = 0;
    const DeviceUses::Transition* transition = nullptr;
  };

  Cell& cell(std::size_t ideal, std::size_t state) { return table_[(state * ideals_.all().size()) + ideal]; }

  /// Tries the ideals that one more stage can reach, and that leave no more work than the other devices can do.
  void extend(std::size_t from, std::size_t kind, const DeviceUses::Transition& transition) {
    const std::vector<Ideal>& all = ideals_.all();
    const Seconds so_far = cell(from, transition.from).value;
    const LinkCost link_cost = problem_.cheapest_link(transition.device);
    std::size_t to =
        std::ranges::lower_bound(all, all.back().work - left_[transition.to], {}, &Ideal::work) - all.begin();
    for (to = std::max(to, from + 1); to < all.size() && all[to].work <= all[from].work + most_work_[kind]; ++to) {
      ++steps_;
      if (Cell& next = cell(to, transition.to); next.value > so_far && ideals_.holds(all[to], all[from])) {
        const Seconds value = std::max(so_far, busy(all[from], all[to], kind, link_cost));
        if (is_better(value, known_) && value < next.value) {
          next = Cell{value, from, &transition};
        }
      }
    }
  }

  Seconds busy(const Ideal& from, const Ideal& to, std::size_t kind, const LinkCost& link_cost) {
    const Problem::Processor& device = problem_.devices[kinds_[kind].front()];
    if (to.size - from.size > device.capacity || ideals_.barred(to, kind) > ideals_.barred(from, kind)) {
      return kForever;
    }
    const Bits before = ideals_.bits(from);
    const Bits after = ideals_.bits(to);
    Seconds time = ideals_.time(to, kind) - ideals_.time(from, kind);
    for (const TensorId id : ideals_.leaving(to)) {
      time += has(before, problem_.tensors[id].maker) ? 0 : device.send_per_byte * problem_.tensors[id].bytes;
    }
    for (const TensorId id : ideals_.leaving(from)) {
      const auto inside = [&](NodeId node) { return has(after, node) && !has(before, node); };
      time +=
          time < known_ && std::ranges::any_of(problem_.readers[id], inside) ? problem_.tensors[id].time(link_cost) : 0;
    }
    steps_ += ideals_.leaving(to).size() + (2 * ideals_.leaving(from).size());
    return time;
  }

  Solution trace_back(const Cell* last) {
    std::vector<std::pair<std::size_t, DeviceId>> stages;
    for (std::size_t to = ideals_.all().size() - 1; to > 0; to = last->from, last = &cell(to, last->transition->from)) {
      stages.emplace_back(to, last->transition->device);
    }
    Solution solution{IdVector<NodeId, StageId>(problem_.nodes.size(), kNone<StageId>), {}};
    for (const auto& [ideal, device] : std::views::reverse(stages)) {
      const StageId stage = solution.device.add(device);
      for (const NodeId node : problem_.nodes.ids()) {
        if (solution.stage[node] == kNone<StageId> && has(ideals_.bits(ideals_.all()[ideal]), node)) {
          solution.stage[node] = stage;
        }
      }
    }
    return solution;
  }

  const Problem& problem_;
  const DeviceKinds& kinds_;
  const DeviceUses& uses_;
  const Ideals& ideals_;
  Seconds known_;
  std::vector<Cell> table_;
  std::vector<double> most_work_;  ///< By kind: what one device can do in the known time.
  std::vector<double> left_;       ///< By state: the work that all unused devices can do in that time.
  std::size_t steps_ = 0;
};

}  // namespace

ExactResult search_ideals(const Problem& problem, Seconds known, std::size_t steps) {
  const DeviceKinds kinds = device_kinds(problem, problem.capacities());
  const DeviceUses uses = device_uses(problem, kinds);
  Ideals ideals(problem, kinds);
  if (uses.in_sequence || problem.nodes.size() > kMostNodes ||
      !ideals.enumerate(kMostWords / std::max(uses.states, (problem.nodes.size() + 63) / 64))) {
    return {};
  }
  return IdealProgram(problem, kinds, uses, ideals, known).run(steps);
}

}  // namespace cleave
