#include "views/cuts.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "plan/modules.h"
#include "support/text.h"

namespace cleave {
namespace {

bool is_named(const Plan& plan, const std::string& node, const std::string& name) {
  return name.empty() || std::ranges::count(Leaf(module_of(node, plan.methods), node, 0).holders, name) > 0;
}

std::string describe_shards(const Plan::Sharding& sharding) {
  std::vector<std::string> rules;
  for (const Plan::Sharding::Reader& reader : sharding.readers) {
    const std::string rule = fmt::format("by {} ({})", reader.rule, reader.exact);
    if (std::ranges::count(rules, rule) == 0) {
      rules.push_back(rule);
    }
  }
  return fmt::format("{} is in {} shards, {}", sharding.weight, sharding.pieces, fmt::join(rules, " and "));
}

std::string describe_chunks(const Plan& plan, const Plan::Chunking& chunking) {
  std::vector<std::string_view> operators;
  for (const Plan::Chunking::Member& member : chunking.nodes) {
    if (member.dims.find("->") != std::string::npos) {
      const std::string_view module = module_of(member.node, plan.methods);
      operators.push_back(module.empty() ? member.node : module);
    }
  }
  std::string where(operators.empty() ? "" : operators.front());
  if (!operators.empty() && operators.back() != operators.front()) {
    where += fmt::format(" to {}", operators.back());
  }
  return fmt::format("{} in {} {}, by {} ({}): {}", count_of(operators.size(), "operator"), chunking.pieces,
                     chunking.length == 0 ? "shards" : "chunks", chunking.rule, chunking.exact, where);
}

}  // namespace

std::vector<std::string> describe_cuts(const Plan& plan, const std::string& name) {
  const auto has_name = [&](const auto& each) { return is_named(plan, each.node, name); };
  std::vector<std::string> lines;
  for (const Plan::Sharding& each : plan.cuts.shards) {
    if (name.empty() || each.weight == name || std::ranges::any_of(each.readers, has_name)) {
      lines.push_back(describe_shards(each));
    }
  }
  for (const Plan::Chunking& each : plan.cuts.chunks) {
    if (std::ranges::any_of(each.nodes, has_name)) {
      lines.push_back(describe_chunks(plan, each));
    }
  }
  for (const std::string& node : plan.cuts.decomposed) {
    if (is_named(plan, node, name)) {
      lines.push_back(node + " is decomposed into simpler operators");
    }
  }
  return lines;
}

std::vector<std::string> summarise_cuts(const Plan& plan) {
  constexpr std::size_t kMostLines = 4;
  std::vector<std::string> lines = describe_cuts(plan, "");
  if (lines.size() > kMostLines) {
    const std::size_t rest = lines.size() - (kMostLines - 1);
    lines.resize(kMostLines);
    lines.back() = fmt::format("and {} more cuts, which explain lists", rest);
  }
  return lines;
}

}  // namespace cleave
