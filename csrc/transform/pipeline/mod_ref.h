#pragma once

#include <map>
#include <set>

#include "transform/pipeline/execution_plan.h"

namespace cleave {

/// What the segments of a course do to memory that is written to, under the module's present settings.
/// Values that may share memory, or hold one another, are in one family. Writes to a segment's own new values are left
/// out.
struct ModRefSummary {
  struct Segment {
    std::map<std::size_t, bool> families;  ///< Whether each is written to, or only read.
    /// By family, the values of the method in which a later segment could see one of its writes.
    std::map<std::size_t, std::set<const jit::Value*>> changed;
    bool is_observable = false;  ///< It draws, prints or uses the module.
    bool uses_module = false;    ///< It reads or assigns an attribute that is assigned to.
  };

  std::vector<Segment> segments;
  std::unordered_map<const jit::Value*, std::size_t> family_of;  ///< For the slots' values, if it is written to.
  std::set<std::size_t> lasting;  ///< Families with a write to an argument, or to the module's state.
};

ModRefSummary summarize_mod_ref(const ExecutionPlan& execution, const jit::Module& split);

}  // namespace cleave
