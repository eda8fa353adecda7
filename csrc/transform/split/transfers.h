#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <functional>
#include <map>

#include "frontend/analysis.h"
#include "transform/split/anchors.h"
#include "transform/split/stages.h"

namespace cleave {

/// What `insert_transfers` needs of a placement.
struct Moves {
  const Labels& labels;
  std::set<EarlySend> early{};
  std::map<TaskId, Fetch> fetches{};
  bool refetch = false;
  /// Whether an attribute or a constant holds an offloaded weight. Empty if none does.
  std::function<bool(const c10::IValue&)> is_offloaded{};
  std::function<jit::Value*(jit::Value* weight, jit::Value* device)> emit_fetch{};
};

/// Makes each operator of a method run on its device, by moving its inputs there and replacing its device arguments,
/// and moves the results to the caller. A value is sent to a device once, unless it is written to in between.
///
/// An operator that needs a tensor's own storage runs wherever that tensor is. So any labels give the original's
/// results; the planner's constraints only make that place the planned one.
///
/// Transfers stand before their readers, except those in `early`, which follow their makers, and fetches.
Trailers insert_transfers(const Analysis& analysis, const MethodAnalysis& method, const Moves& moves,
                          DeviceAnchors& anchors);

/// Like `emit_move`, but tensors of `value` that share a storage also share one on `device`. The code is plain
/// TorchScript, so the split still loads without Cleave.
torch::jit::Value* emit_move_keeping_views(torch::jit::Value* value, torch::jit::Value* device);

}  // namespace cleave
