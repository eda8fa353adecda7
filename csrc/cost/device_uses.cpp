#include "cost/device_uses.h"

namespace cleave {
namespace {

constexpr std::size_t kMostStates = 130;

bool is_reusable(const Problem& problem, DeviceId id) {
  const Problem::Processor& device = problem.devices[id];
  return device.capacity == kUnlimited && !device.one_stage &&
         (problem.objective == Objective::kLatency || problem.limits_stages());
}

}  // namespace

DeviceUses device_uses(const Problem& problem, const DeviceKinds& kinds) {
  DeviceUses uses;
  std::size_t limited = 0;
  for (const std::vector<DeviceId>& kind : kinds) {
    if (!is_reusable(problem, kind.front())) {
      uses.states = std::min(uses.states * (kind.size() + 1), kMostStates + 1);
      limited += kind.size();
    }
  }
  uses.in_sequence = uses.states > kMostStates;
  if (uses.in_sequence) {
    uses.states = limited + 1;
  }
  std::size_t stride = 1;
  std::size_t passed = 0;
  for (const std::vector<DeviceId>& kind : kinds) {
    std::vector<DeviceUses::Transition>& transitions = uses.transitions.emplace_back();
    if (is_reusable(problem, kind.front())) {
      for (std::size_t state = 0; state < uses.states; ++state) {
        transitions.push_back({state, state, kind.front()});
      }
    } else if (uses.in_sequence) {
      for (const DeviceId id : kind) {
        transitions.push_back({passed, passed + 1, id});
        ++passed;
      }
    } else {
      for (std::size_t state = 0; state < uses.states; ++state) {
        if (const std::size_t used = state / stride % (kind.size() + 1); used < kind.size()) {
          transitions.push_back({state, state + stride, kind[used]});
        }
      }
      stride *= kind.size() + 1;
    }
  }
  return uses;
}

}  // namespace cleave
