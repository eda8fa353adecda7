#pragma once

#include <map>
#include <set>

#include "alias/ordering.h"
#include "transform/pipeline/execution_plan.h"

namespace cleave {

/// What the segments of an execution plan read and write, by alias set, in the module's present mode. Only the sets
/// that something writes to are listed. A segment's writes to values that it made itself count as reads.
struct ModRefSummary {
  struct Segment {
    ModRef accesses;
    /// For each alias set that the segment writes to, the slots' values in which a later segment could see the write.
    std::map<AliasSetId, std::set<const jit::Value*>> changed;
    bool is_observable = false;  ///< It draws, prints or uses the module.
    bool uses_module = false;    ///< It reads or assigns an attribute that the method rebinds.
  };

  std::vector<Segment> segments;
  std::unordered_map<const jit::Value*, AliasSetId> set_of;  ///< For the slots' values.
  std::set<AliasSetId> lasting;  ///< The sets with a write to an argument, or to the module's state.
};

ModRefSummary summarize_mod_ref(const ExecutionPlan& execution, const jit::Module& split);

}  // namespace cleave
