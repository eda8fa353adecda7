#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "frontend/analysis.h"

namespace cleave {

/// Lets a method's code find its devices at run time. A device is known by a tensor on it, its anchor, never by name.
///
/// The anchors are defined in a prologue, after the constants and attribute reads. So `reorder` comes first.
class DeviceAnchors {
 public:
  /// `emit_anchor` is called at most once for each device, with the insertion point in the prologue.
  DeviceAnchors(const Analysis& analysis, const MethodAnalysis& method,
                std::function<jit::Value*(DeviceId)> emit_anchor);

  /// A device's anchor. For kNone it is the caller's: the first tensor among the arguments.
  jit::Value* anchor(DeviceId device);
  jit::Value* caller() { return anchor(kNone<DeviceId>); }

  /// A placeholder that dead-code elimination removes. What is inserted before it is part of the prologue.
  [[nodiscard]] jit::Node* prologue_end() const { return prologue_end_; }

  /// Notes that an attribute or a constant is sure to be on a device.
  void settle(const jit::Value* weight, DeviceId device) { weights_[weight] = device; }
  /// The anchor of the device that `settle` recorded for a weight, or null.
  jit::Value* anchor_of(const jit::Value* weight);

 private:
  std::function<jit::Value*(DeviceId)> emit_anchor_;
  jit::Node* prologue_end_;
  std::map<DeviceId, jit::Value*> by_device_;
  std::unordered_map<const jit::Value*, DeviceId> weights_;
};

}  // namespace cleave
