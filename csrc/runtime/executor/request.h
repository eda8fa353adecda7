#pragma once

#include <ATen/ThreadLocalState.h>

#include <future>
#include <mutex>

#include "runtime/executor/loaded_plan.h"
#include "runtime/executor/scheduler.h"
#include "runtime/transport/message.h"

namespace cleave {

/// Gets a request's result, or else its error. It is called once, from any thread.
using Reply = std::function<void(c10::IValue, std::exception_ptr)>;
/// A reply that keeps a promise.
Reply reply_to(std::shared_ptr<std::promise<c10::IValue>> promise);

using Send = std::function<void(std::int64_t rank, Message)>;

/// One call's values, as far as one rank has them. A segment whose input has failed does not run, and fails likewise.
/// So every segment of every request ends, and nothing else has to be told.
class Request final : public Job {
 public:
  /// On rank 0. The segments run with this thread's settings, such as autocast, and without gradients unless the method
  /// takes some.
  Request(std::shared_ptr<const LoadedPlan> loaded, Send post, jit::Stack arguments, Reply reply);
  /// On the others.
  Request(std::shared_ptr<const LoadedPlan> loaded, Send post);

  void run(std::int64_t request, std::size_t segment, std::size_t replica) override;
  void cancel(const std::exception_ptr& error) override;

  /// Takes in what another rank's segment has made.
  void accept(Message message);

 private:
  struct Outcome {
    Failure failure{};
    Events events{};
  };

  /// Waits on `streams` for the segments before, and returns the first of their failures.
  Failure gather(std::size_t segment, const Streams& streams, jit::Stack& stack);
  void execute(std::size_t segment, const LoadedPlan::Replica& replica, jit::Stack& stack);
  [[nodiscard]] std::map<std::int64_t, Message> messages_of(std::size_t segment, const jit::Stack& outputs) const;
  void keep(std::size_t slot, c10::IValue& value);
  void answer(c10::IValue result, const std::exception_ptr& error);

  std::shared_ptr<const LoadedPlan> loaded_;
  Send post_;
  jit::Stack arguments_;
  std::optional<at::ThreadLocalState> settings_;
  Streams callers_;
  bool grad_mode_ = false;  ///< In a method that takes gradients: the caller's, and then as the latest segment left it.
  std::mutex mutex_;
  Reply reply_;
  jit::Stack values_;  ///< By slot, for as long as a segment has yet to take them.
  std::vector<int> readers_;
  std::vector<Outcome> outcomes_;
};

}  // namespace cleave
