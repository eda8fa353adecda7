#pragma once

#include <algorithm>
#include <functional>
#include <random>

#include "cost/evaluate.h"
#include "cost/staging.h"

namespace cleave::test {

enum class Rules : std::uint8_t { kOneStage, kPipeline, kSerial, kOverlapping, kThroughput, kDataflow };
inline constexpr std::array kAllRules{Rules::kOneStage,    Rules::kPipeline,   Rules::kSerial,
                                      Rules::kOverlapping, Rules::kThroughput, Rules::kDataflow};

/// Two limited devices, often unlike, and mostly a third without a limit. The first two rules have one stage each.
inline void add_random_devices(Problem& problem, Rules rules, std::size_t nodes, std::mt19937& random) {
  const bool one_stage = rules == Rules::kOneStage || rules == Rules::kPipeline;
  const bool alike = random() % 2 == 0;
  const auto capacity = [&] { return static_cast<Bytes>(8 + (random() % (4 * nodes))); };
  const Problem::Processor first{.capacity = capacity(),
                                 .blocking = rules == Rules::kSerial,
                                 .one_stage = one_stage,
                                 .send_per_byte = one_stage ? 1.0 : 0.0};
  problem.devices.add(first);
  Problem::Processor& second = problem.devices[problem.devices.add(first)];
  second.capacity = alike ? first.capacity : capacity();
  second.column = alike ? 0 : 1;
  if (random() % 4 > 0) {
    problem.devices.add({.column = 2, .blocking = !one_stage, .one_stage = one_stage});
  }
  for (std::size_t pair = 0; pair < problem.devices.size() * problem.devices.size(); ++pair) {
    const bool is_free = one_stage && pair % problem.devices.size() == 2;
    problem.link_costs.push_back(is_free ? LinkCost()
                                 : alike ? LinkCost{0, 1}
                                         : LinkCost{0.25 * (random() % 3), 0.5 * (1 + (random() % 3))});
  }
}

/// Has branches, nodes that take no time, nodes that a device lacks, groups, and tensors that take memory. Where a
/// device may run several stages, some tensors are those of a loop: sent several times, and read in the next trip.
inline Problem random_problem(Rules rules, std::size_t nodes, unsigned seed) {
  std::mt19937 random(seed);
  Problem problem;
  problem.objective =
      rules == Rules::kPipeline || rules == Rules::kThroughput ? Objective::kThroughput : Objective::kLatency;
  problem.time_model = rules == Rules::kDataflow ? TimeModel::kDataflow : TimeModel::kStages;
  add_random_devices(problem, rules, nodes, random);
  problem.times.resize(3);
  const std::size_t loop = problem.limits_stages() || seed % 3 > 0 ? 0 : random() % nodes;  // Its last node.
  std::vector<std::pair<NodeId, NodeId>> order;
  for (std::size_t at = 0; at < nodes; ++at) {
    const Load load{static_cast<Bytes>(random() % 9), problem.limits_stages() ? 0 : static_cast<Bytes>(random() % 4)};
    const NodeId node = problem.nodes.add({load, load, DeviceSet((1U << problem.devices.size()) - 1)});
    if (random() % 8 == 0) {
      problem.nodes[node].allowed.reset(random() % problem.devices.size());
    } else if (random() % 6 == 0) {
      problem.nodes[node].group = GroupId{0};
    }
    const auto time = static_cast<Seconds>(random() % 8);
    for (std::size_t column = 0; column < 3; ++column) {
      problem.times[column].add(time * static_cast<double>(1 + (random() % (1 + (2 * column)))));
    }
    std::vector<NodeId> readers;
    for (std::size_t later = at + 1; later < std::min(nodes, at + 5); ++later) {
      if (random() % 5 < 2) {
        readers.push_back(static_cast<NodeId>(later));
      }
    }
    const bool is_in_loop = loop > 0 && at > 0 && at <= loop;
    if (is_in_loop) {
      order.emplace_back(static_cast<NodeId>(at - 1), node);
      readers.insert(readers.begin(), static_cast<NodeId>(random() % at));
    }
    if (!readers.empty()) {
      const Bytes held = problem.limits_stages() ? 0 : static_cast<Bytes>(seed % 3);
      problem.tensors.add({node, static_cast<double>(random() % 6), held % 2, held / 2, is_in_loop ? 3.0 : 1.0});
      problem.readers.add_row(readers);
    }
  }
  problem.connect(order);
  return problem;
}

inline bool is_valid(const Problem& problem, const Solution& solution) {
  for (const NodeId node : problem.nodes.ids()) {
    if (std::ranges::any_of(problem.before[node], [&](NodeId n) { return solution.stage[n] > solution.stage[node]; })) {
      return false;
    }
  }
  return obeys_rules(problem, solution) &&
         fits(memory_of(problem, solution, &Problem::Node::load), problem.capacities());
}

/// Calls `visit` with each way to give each of `items` one of `choices` numbers.
template <class Id, class Choice>
void for_each_choice(IdVector<Id, Choice>& items, std::size_t choices, const std::function<void()>& visit) {
  std::ranges::fill(items, Choice{});
  for (auto digit = items.begin(); digit != items.end();) {
    visit();
    for (digit = items.begin(); digit != items.end() && index(*digit) + 1 == choices; ++digit) {
      *digit = Choice{};
    }
    if (digit != items.end()) {
      *digit = static_cast<Choice>(index(*digit) + 1);
    }
  }
}

/// The least value of any solution, or kForever. Where the order of stages matters, it tries every one.
inline Seconds brute_force(const Problem& problem) {
  const std::size_t count = problem.nodes.size();
  Seconds best = kForever;
  const auto consider = [&](const Solution& solution) {
    best = is_valid(problem, solution) ? std::min(best, value_of(problem, solution)) : best;
  };
  Solution solution{IdVector<NodeId, StageId>(count), {}};
  if (problem.limits_stages() || problem.is_serial() || problem.objective == Objective::kThroughput) {
    NodeLabels labels(count);
    for_each_choice(labels, problem.devices.size(), [&] {
      solution.device = {};
      for (const DeviceId id : problem.devices.ids()) {
        solution.device.add(id);
      }
      for (const NodeId node : labels.ids()) {
        const bool shares = problem.devices[labels[node]].one_stage;
        solution.stage[node] = shares ? static_cast<StageId>(labels[node]) : solution.device.add(labels[node]);
      }
      if (const std::optional<Solution> ordered = in_running_order(problem, solution)) {
        consider(*ordered);
      }
    });
    return best;
  }
  for_each_choice(solution.stage, count, [&] {
    std::bitset<64> used;
    bool is_ordered = true;
    for (const NodeId node : problem.nodes.ids()) {
      used.set(index(solution.stage[node]));
      is_ordered &= std::ranges::all_of(problem.before[node],
                                        [&](NodeId n) { return solution.stage[n] <= solution.stage[node]; });
    }
    if (is_ordered && (used >> used.count()).none()) {
      solution.device = IdVector<StageId, DeviceId>(used.count());
      for_each_choice(solution.device, problem.devices.size(), [&] { consider(solution); });
    }
  });
  return best;
}

/// The largest problem that brute force gets through quickly.
inline std::size_t small_size(Rules rules, unsigned seed) {
  return 2 + (seed % (rules == Rules::kOverlapping || rules == Rules::kDataflow ? 4 : 7));
}

}  // namespace cleave::test
