#pragma once

#include <unordered_map>

#include "shard/editor.h"
#include "shard/run.h"

namespace cleave::shard {

/// For values of the original nodes, those that stand for them in the code of a cut.
class Substitutes {
 public:
  jit::Value* operator()(jit::Value* value) const {
    const auto found = values_.find(value);
    return found == values_.end() ? value : found->second;
  }
  void set(const jit::Value* value, jit::Value* substitute) { values_[value] = substitute; }

  /// The inputs of a node. Each argument list is made anew.
  [[nodiscard]] std::vector<jit::Value*> inputs_of(jit::Node* node) const;

 private:
  std::unordered_map<const jit::Value*, jit::Value*> values_;
};

/// Emits an `If`. Each function emits one side, and returns its results.
using Side = std::function<std::vector<jit::Value*>()>;
jit::Node* emit_if(jit::Value* condition, const Side& yes, const Side& no);

/// A value that nothing reads.
jit::Value* emit_unset(jit::Graph& graph, const c10::TypePtr& type);

struct EmittedTrips {
  std::vector<jit::Value*> outputs;      ///< Whole, or unset if there was no trip.
  std::vector<jit::Node*> first_pieces;  ///< For each step.
};

/// Emits the trips of a run if `is_cut` holds: as a loop, or one after the other if `chunking` has no length.
EmittedTrips emit_trips(Editor& editor, const Run& run, const Plan::Chunking& chunking, const Size& is_cut,
                        const Substitutes& substitutes);

/// Whether all that uses a value is the method's result, or a container that is.
bool is_only_returned(const jit::Value* value);

}  // namespace cleave::shard
