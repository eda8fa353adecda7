#include <algorithm>

#include "cost/device_uses.h"
#include "cost/interval_sums.h"
#include "cost/staging.h"
#include "partition/search/search.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

constexpr std::size_t kMostBlocks = 768;
constexpr std::size_t kMostOrders = 48;

/// The positions where a slice may start, then the end; the nodes between two are a block. A long order is divided into
/// stretches balanced by node count, time and size, and only the cheapest cut in each is a candidate.
std::vector<std::size_t> block_starts(const Problem& problem, const std::vector<NodeId>& order) {
  std::vector<std::size_t> starts(order.size() <= kMostBlocks ? order.size() + 1 : 1);
  std::iota(starts.begin(), starts.end(), 0);
  if (order.size() <= kMostBlocks) {
    return starts;
  }
  const std::vector<double> across = bytes_across(problem, order);
  const IdVector<NodeId, Seconds>& times = problem.times.front();
  const double all_time = std::accumulate(times.begin(), times.end(), 1e-30);
  double all_size = 1;
  for (const Problem::Node& node : problem.nodes) {
    all_size += static_cast<double>(node.load.size);
  }
  double share = 0;
  for (std::size_t at = 1, cheapest = 1; at < order.size(); ++at) {
    if (across[at] <= across[cheapest]) {
      cheapest = at;
    }
    share += (times[order[at]] / all_time) + (static_cast<double>(problem.nodes[order[at]].load.size) / all_size) +
             (1.0 / static_cast<double>(order.size()));
    if (share * kMostBlocks >= 3) {
      starts.push_back(cheapest);
      cheapest = at + 1;
      share = 0;
    }
  }
  starts.push_back(order.size());
  return starts;
}

/// What crosses the border of each slice. `held` is the last term of a MemoryEstimate, as a sum for each interval: the
/// dynamic program asks for all intervals, and could not add and remove their nodes.
struct Traffic {
  IntervalSums bytes_in;
  IntervalSums tensors_in;
  IntervalSums bytes_out;
  IntervalSums held;

  Traffic(const Problem& problem, const IdVector<NodeId, std::uint32_t>& block, std::size_t blocks)
      : bytes_in(blocks), tensors_in(blocks), bytes_out(blocks), held(blocks) {
    std::vector<std::size_t> readers;
    for (const TensorId id : problem.tensors.ids()) {
      const Problem::Tensor& tensor = problem.tensors[id];
      readers.clear();
      for (const NodeId reader : problem.readers[id]) {
        readers.push_back(block[reader]);
      }
      std::ranges::sort(readers);
      const std::size_t past_maker = tensor.maker == kNone<NodeId> ? 0 : block[tensor.maker] + 1;
      std::size_t past = 0;
      for (const std::size_t reader : readers) {  // Charge the slices without the maker whose first reader this is.
        const bool is_carried = reader + 1 < past_maker;
        const std::size_t first = is_carried ? past : std::max(past, past_maker);
        const std::size_t end = is_carried ? past_maker - 1 : blocks;
        bytes_in.add(first, reader + 1, reader, end, tensor.bytes);
        tensors_in.add(first, reader + 1, reader, end, tensor.count);
        held.add(first, reader + 1, reader, end, static_cast<double>(tensor.held_per_device + tensor.weight_copy));
        held.add(past_maker, reader + 1, reader, blocks, static_cast<double>(tensor.held_per_reader));
        past = reader + 1;
      }
      if (past_maker > 0 && past > 0) {
        bytes_out.add(0, past_maker, past_maker - 1, past - 1, tensor.bytes);
      }
    }
    for (IntervalSums* sums : {&bytes_in, &tensors_in, &bytes_out, &held}) {
      sums->finish();
    }
  }
};

/// The dynamic program on one order.
class Slicer {
 public:
  Slicer(const Problem& problem, const DeviceBytes& room, const DeviceKinds& kinds, const DeviceUses& uses,
         std::vector<NodeId> order)
      : problem_(problem),
        room_(room),
        kinds_(kinds),
        uses_(uses),
        order_(std::move(order)),
        starts_(block_starts(problem, order_)),
        blocks_(starts_.size() - 1),
        block_(number_blocks()),
        traffic_(problem, block_, blocks_),
        best_((blocks_ + 1) * uses.states) {}

  std::optional<Solution> run(std::size_t& steps) {
    std::vector<std::vector<Block>> totals;
    for (const std::vector<DeviceId>& kind : kinds_) {
      totals.push_back(blocks_on(kind.front()));
    }
    steps += (10 * blocks_ * blocks_) + (order_.size() * (60 + (4 * kinds_.size())));
    cell(0, 0).value = 0;
    for (std::size_t first = 0; first < blocks_; ++first) {
      for (std::size_t state = 1; uses_.in_sequence && state < uses_.states; ++state) {
        cell(first, state) = std::min(cell(first, state), cell(first, state - 1));
      }
      for (std::size_t kind = 0; kind < kinds_.size(); ++kind) {
        steps += extend(first, kind, totals[kind]);
      }
    }
    const Cell& end = *std::min_element(&cell(blocks_, 0), &cell(blocks_, 0) + uses_.states);
    return end.value == kForever ? std::nullopt : std::optional(trace_back(end));
  }

 private:
  struct Block {
    Seconds time = 0;
    Load load;
    bool barred = false;
  };

  /// The best slicing up to one block in one DeviceUses state: its value, and its last slice.
  struct Cell {
    Seconds value = kForever;
    std::size_t first = 0;
    const DeviceUses::Transition* transition = nullptr;
    bool operator<(const Cell& other) const { return is_better(value, other.value); }
  };

  Cell& cell(std::size_t place, std::size_t state) { return best_[(place * uses_.states) + state]; }

  [[nodiscard]] IdVector<NodeId, std::uint32_t> number_blocks() const {
    IdVector<NodeId, std::uint32_t> block(order_.size());
    for (std::uint32_t number = 0; number < blocks_; ++number) {
      for (std::size_t at = starts_[number]; at < starts_[number + 1]; ++at) {
        block[order_[at]] = number;
      }
    }
    return block;
  }

  [[nodiscard]] std::vector<Block> blocks_on(DeviceId device) const {
    std::vector<Block> blocks(blocks_);
    for (const NodeId node : problem_.nodes.ids()) {
      Block& block = blocks[block_[node]];
      if (problem_.allows(node, device)) {
        block.time += problem_.time(node, device);
        block.load.add(problem_.nodes[node].load);
      } else if (const DeviceId other = problem_.fastest(node); problem_.limits_stages() || other == kNone<DeviceId>) {
        block.barred = true;
      } else {
        block.time += problem_.time(node, other);
        for (const TensorId tensor : problem_.touched[node]) {
          block.time += problem_.tensors[tensor].time(problem_.link_cost(device, other));
        }
      }
    }
    return blocks;
  }

  /// Tries each slice that starts at `first`, and returns the steps that it took.
  std::size_t extend(std::size_t first, std::size_t kind, const std::vector<Block>& blocks) {
    open_.clear();
    for (const DeviceUses::Transition& transition : uses_.transitions[kind]) {
      if (cell(first, transition.from).value < kForever) {
        open_.push_back(&transition);
      }
    }
    const DeviceId device = kinds_[kind].front();
    const Problem::Processor& processor = problem_.devices[device];
    const LinkCost link_cost = problem_.cheapest_link(device);
    Block sum;
    std::size_t last = first;
    for (; last < blocks_ && !blocks[last].barred && !open_.empty(); ++last) {
      sum.load.add(blocks[last].load);
      sum.time += blocks[last].time;
      if (sum.load.total() + static_cast<Bytes>(traffic_.held(first, last)) > room_[device]) {
        break;
      }
      const Seconds cost = sum.time + (link_cost.latency * traffic_.tensors_in(first, last)) +
                           (link_cost.per_byte * traffic_.bytes_in(first, last)) +
                           (processor.send_per_byte * traffic_.bytes_out(first, last));
      for (const DeviceUses::Transition* transition : open_) {
        const Seconds so_far = cell(first, transition->from).value;
        const Cell next{problem_.objective == Objective::kLatency ? so_far + cost : std::max(so_far, cost), first,
                        transition};
        if (Cell& known = cell(last + 1, transition->to); next < known) {
          known = next;
        }
      }
    }
    return (last - first) * (open_.size() + 4);
  }

  Solution trace_back(const Cell& end) {
    NodeLabels labels(order_.size());
    std::size_t past = blocks_;
    for (const Cell* at = &end; past > 0; past = at->first, at = &cell(at->first, at->transition->from)) {
      for (std::size_t i = starts_[at->first]; i < starts_[past]; ++i) {
        const NodeId node = order_[i];
        labels[node] = problem_.allows(node, at->transition->device) ? at->transition->device : problem_.fastest(node);
      }
    }
    for (const GroupId group : problem_.groups.ids()) {
      for (const NodeId node : problem_.groups[group]) {
        labels[node] = labels[problem_.groups[group].front()];
      }
    }
    return stages_along(order_, labels);
  }

  const Problem& problem_;
  const DeviceBytes& room_;
  const DeviceKinds& kinds_;
  const DeviceUses& uses_;
  std::vector<NodeId> order_;
  std::vector<std::size_t> starts_;
  std::size_t blocks_;
  IdVector<NodeId, std::uint32_t> block_;
  Traffic traffic_;
  std::vector<Cell> best_;
  std::vector<const DeviceUses::Transition*> open_;
};

}  // namespace

std::vector<Solution> slice_orders(const Problem& problem, const DeviceBytes& room, std::size_t steps) {
  const DeviceKinds kinds = device_kinds(problem, room);
  const DeviceUses uses = device_uses(problem, kinds);
  std::vector<Solution> found;
  std::vector<std::vector<NodeId>> tried;
  std::size_t taken = 0;
  for (std::size_t number = 0; number < kMostOrders && (number == 0 || taken < steps); ++number) {
    check_interrupt();
    std::vector<NodeId> order = topological_order(problem, number);
    taken += 20 * order.size();
    if (std::ranges::count(tried, order) == 0) {
      tried.push_back(order);
      std::optional<Solution> solution = Slicer(problem, room, kinds, uses, std::move(order)).run(taken);
      if (solution && std::ranges::count(found, *solution) == 0) {
        found.push_back(*std::move(solution));
      }
    }
  }
  return found;
}

}  // namespace cleave
