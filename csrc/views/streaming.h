#pragma once

#include "plan/modules.h"

/// What the views show of offloaded weights.
namespace cleave {

/// A fetch, on its device's link.
struct TimedFetch {
  std::size_t node;  ///< Its reader's index among the located nodes.
  Bytes bytes;
  Seconds start;
  Seconds end;
};

std::vector<TimedFetch> timed_fetches(const Plan& plan, const Located& located);

/// A sentence on how much is streamed, from where, and how long that holds the devices up. Empty if nothing is.
std::string describe_streaming(const Plan& plan);

/// The homes of the weights that are a module's, or a node's module's, or that have this name.
std::map<std::string, std::string> homes_under(const Plan& plan, const std::string& name);

}  // namespace cleave
