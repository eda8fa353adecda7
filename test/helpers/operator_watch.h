#pragma once

#include <ATen/record_function.h>

#include <map>
#include <string>

#include "ir/values.h"

namespace cleave::test {

/// Counts the operators that the interpreter calls with a tensor of sim:0, or that return one, on this thread.
/// What an operator calls in turn is its own business.
class OperatorWatch {
 public:
  OperatorWatch()
      : handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(enter, leave)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))) {
    counts_.clear();
  }
  OperatorWatch(const OperatorWatch&) = delete;
  OperatorWatch& operator=(const OperatorWatch&) = delete;
  OperatorWatch(OperatorWatch&&) = delete;
  OperatorWatch& operator=(OperatorWatch&&) = delete;
  ~OperatorWatch() { at::removeCallback(handle_); }

  [[nodiscard]] static const std::map<std::string, int>& counts() { return counts_; }

 private:
  /// A boxed call reports the interpreter's whole stack, of which the last `count` values are its own.
  static bool on_first_sim(const auto& stack, std::size_t count) {
    bool found = false;
    for (std::size_t i = stack.size() - std::min(count, stack.size()); i < stack.size(); ++i) {
      for_each_tensor(stack[i],
                      [&](const at::Tensor& tensor) { found |= tensor.device() == c10::Device(c10::kPrivateUse1, 0); });
    }
    return found;
  }

  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
    if (depth_++ == 0) {
      on_sim_ = on_first_sim(call.inputs(), call.num_inputs());
    }
    return nullptr;
  }

  static void leave(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    if (--depth_ == 0 && (on_sim_ || on_first_sim(call.outputs(), call.num_outputs()))) {
      ++counts_[call.name()];
    }
  }

  static inline thread_local int depth_ = 0;
  static inline thread_local bool on_sim_ = false;
  static inline thread_local std::map<std::string, int> counts_;  // NOLINT(bugprone-throwing-static-initialization)
  at::CallbackHandle handle_;
};

}  // namespace cleave::test
