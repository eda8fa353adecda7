#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "support/fail.h"
#include "transform/prune/slice.h"

namespace cleave {
namespace {

std::string listed(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 12;
  const std::size_t shown = std::min(names.size(), kShown);
  const std::string text = fmt::format("{}", fmt::join(std::span(names).first(shown), ", "));
  return shown == names.size() ? text : fmt::format("{} and {} more", text, names.size() - shown);
}

std::optional<std::string> name_of(const DependenceGraph::Item& item, Places& places) {
  if (item.value != nullptr) {  // A value that is cut as a module's result goes by its node's name.
    const auto is_cut = [](const jit::Use& use) {
      return use.user->kind() == prim::Print && use.user->hasAttribute(c10::attr::name);
    };
    return std::ranges::any_of(item.value->uses(), is_cut) ? places.node_name_of(item.value)
                                                           : places.name_of(item.value);
  }
  const bool is_operation = item.node != nullptr && item.node->blocks().empty() && item.node->outputs().size() == 1;
  return is_operation ? places.name_of(item.node->output()) : std::nullopt;
}

/// Names the values to suggest as inputs: the last that depend on a missing item and on none of the given inputs.
std::vector<std::string> crossing(const SliceContext& context, const ItemSet& kept, const ItemSet& lost,
                                  Places& places) {
  std::vector<ItemId> starts = context.probes(context.criteria.outputs);
  for (const Criterion& criterion : context.criteria.inputs) {
    for (const std::vector<jit::Value*>& fields : criterion.stand_ins) {
      for (const jit::Value* field : fields) {
        if (field != nullptr) {
          starts.push_back(context.id(field));
        }
      }
    }
  }
  ItemSet downstream(kept.size(), false);
  add_reachable(context.dependences.needed_by, starts, downstream);

  std::vector<ItemId> pending;
  ItemSet seen = downstream;
  for (const ItemId id : kept.ids()) {
    if (kept[id] && downstream[id]) {
      pending.push_back(id);
    }
  }
  std::vector<std::string> names;
  std::set<std::string> known;
  for (std::size_t next = 0; next < pending.size(); ++next) {
    for (const ItemId need : context.dependences.needs[pending[next]]) {
      if (lost[need] && !seen[need]) {
        seen[need] = true;
        if (const std::optional<std::string> name = name_of(context.dependences.items[need], places); !name) {
          pending.push_back(need);
        } else if (known.insert(*name).second) {
          names.push_back(*name);
        }
      }
    }
  }
  return names;
}

using LocationSet = std::set<LocationId>;

/// One field of an input.
struct Cut {
  const Criterion* criterion;
  std::size_t position;
  LocationSet own;
  LocationSet origin;  ///< The locations that the field had before the cut.
};

bool overlap(const LocationSet& first, const LocationSet& second) {
  return std::ranges::any_of(first, [&](LocationId each) { return second.contains(each); });
}

/// The cuts of all the inputs, in program order.
std::vector<Cut> cuts_of(const SliceContext& context) {
  const auto locations = [&](const jit::Value* value) {
    const std::vector<LocationId> all = context.aliases.locations().of(value);
    return LocationSet(all.begin(), all.end());
  };
  std::vector<Cut> cuts;
  for (const Criterion& criterion : context.criteria.inputs) {
    for (std::size_t site = 0; site < criterion.probes.size(); ++site) {
      for (std::size_t field = 0; field < criterion.stand_ins[site].size(); ++field) {
        if (const jit::Value* stand_in = criterion.stand_ins[site][field]) {
          cuts.push_back({&criterion, context.position(criterion.probes[site]), locations(stand_in),
                          locations(criterion.probes[site]->input(field))});
        }
      }
    }
  }
  std::ranges::stable_sort(cuts, {}, &Cut::position);
  for (Cut& cut : cuts) {
    for (const Cut& earlier : std::span(cuts.data(), &cut)) {
      if (overlap(cut.origin, earlier.own)) {
        cut.origin.insert(earlier.origin.begin(), earlier.origin.end());
      }
    }
  }
  return cuts;
}

/// For each location, the last position at which a write shows in a node that is kept.
IdVector<LocationId, std::size_t> last_reads(const SliceContext& context, const ItemSet& kept) {
  IdVector<LocationId, std::size_t> last(context.aliases.locations().size(), 0);
  for (const jit::Node* node : context.effects.order) {
    for (const Operand& operand : context.effects.of.at(node).operands) {
      if (kept[context.id(node)] && node->blocks().empty()) {
        for (const LocationId location : context.aliases.locations().of(operand.value())) {
          last[location] =
              std::max(last[location], horizon(context.effects, context.aliases.locations(), node, operand.value()));
        }
      }
    }
  }
  return last;
}

}  // namespace

void refuse_missing(const SliceContext& context, const ItemSet& kept, std::vector<ItemId> missing, Places& places) {
  std::erase_if(missing, [&](ItemId id) { return !kept[id]; });
  if (missing.empty()) {
    return;
  }
  ItemSet lost(kept.size(), false);
  add_reachable(context.dependences.needed_by, missing, lost);
  const std::vector<std::string> sources = c10::fmap(missing, [&](ItemId id) {
    const DependenceGraph::Item& item = context.dependences.items[id];
    const std::string name = name_of(item, places).value_or("a loop");
    return item.value != nullptr ? name : "the random draw of " + name;
  });
  const std::vector<std::string> names = crossing(context, kept, lost, places);
  if (names.empty() || names == sources) {
    fail("the outputs need {}, which the inputs do not give\n  add that to the inputs, or cut earlier",
         listed(sources));
  }
  fail(
      "the outputs need {}, which the inputs do not give\n  that comes from {}\n  add the one or the other to the "
      "inputs",
      listed(names), listed(sources));
}

void refuse_shared_memory(const SliceContext& context, const ItemSet& kept, Places& places) {
  const std::vector<Cut> cuts = cuts_of(context);
  if (cuts.empty()) {
    return;
  }
  const IdVector<LocationId, std::size_t> last = last_reads(context, kept);
  const auto check = [&](const Cut& cut, const LocationSet& written, const LocationSet& read) {
    std::size_t until = 0;
    for (const LocationId each : read) {
      until = std::max(until, last[each]);
    }
    for (const LocationId location : written) {
      for (const jit::Node* writer : context.dependences.writers[location]) {
        if (context.position(writer) > cut.position && context.position(writer) <= until) {
          fail(
              "{} cannot be an input: it may share memory with another value, and {} then writes to one of them\n"
              "  cut after that write, or before the two part",
              cut.criterion->place.name, name_of({.node = writer}, places).value_or(writer->kind().toQualString()));
        }
      }
    }
  };
  for (const Cut& cut : cuts) {
    LocationSet others = cut.origin;
    for (const Cut& other : cuts) {
      if (&other != &cut && overlap(other.origin, cut.origin)) {
        others.insert(other.own.begin(), other.own.end());
      }
    }
    check(cut, others, cut.own);
    check(cut, cut.own, others);
  }
}

}  // namespace cleave
