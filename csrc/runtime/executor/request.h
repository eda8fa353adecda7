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
/// Returns a reply that sets the promise's value or exception.
Reply reply_to(std::shared_ptr<std::promise<c10::IValue>> promise);

using Send = std::function<void(std::int64_t rank, Message)>;

/// What a request takes over from the thread that submits it.
struct Caller {
  /// This thread's. It waits for arguments that are on a device on which no segment has a stream.
  static Caller current(const LoadedPlan& loaded, const jit::Stack& arguments);

  at::ThreadLocalState settings;
  bool grad_mode;
  Streams streams;
};

/// One call of the method, with the values of it that this rank holds. A segment that follows a failed one does not
/// run, and passes the failure on. So every segment of every request ends, and errors need no separate signal.
class Request final : public Job {
 public:
  /// For rank 0. The segments run with the caller's thread-local state, such as autocast, and with gradients
  /// off unless the method takes gradients itself. Once `is_abandoned` holds, the remaining ones are skipped.
  Request(std::shared_ptr<const LoadedPlan> loaded, Send post, jit::Stack arguments, Caller caller, Reply reply,
          std::function<bool()> is_abandoned);
  /// For the other ranks, which get all their values through `accept`.
  Request(std::shared_ptr<const LoadedPlan> loaded, Send post);

  void run(std::int64_t request, std::size_t segment, std::size_t replica) override;
  void run_together(std::span<const std::pair<std::int64_t, Job*>> jobs, std::size_t segment) override;
  void cancel(const std::exception_ptr& error) override;
  [[nodiscard]] std::exception_ptr fatal_error() override;

  /// Stores the outputs, or the failure, of a segment that ran on another rank.
  void accept(Message message);

 private:
  struct Outcome {
    Failure failure{};
    Events events{};
  };

  /// Puts the segment's inputs on `stack`; `streams` wait for its predecessors. Returns their earliest failure, if any.
  Failure gather(std::size_t segment, const Streams& streams, jit::Stack& stack);
  /// Runs some of a segment's code under this request's settings.
  void execute(std::size_t segment, const Streams& streams, const std::function<void()>& code);
  /// Hands on the outputs of a segment, which are on `stack`, or else the failure that it inherited or its `error`.
  void conclude(std::int64_t request, std::size_t segment, const Streams& streams, jit::Stack stack, Failure inherited,
                const std::exception_ptr& error);
  [[nodiscard]] std::map<std::int64_t, Message> messages_of(std::size_t segment, const jit::Stack& outputs) const;
  void keep(std::size_t slot, c10::IValue& value);
  void answer(c10::IValue result, const std::exception_ptr& error);

  std::shared_ptr<const LoadedPlan> loaded_;
  Send post_;
  jit::Stack arguments_;
  std::optional<at::ThreadLocalState> settings_;
  Streams callers_;
  std::function<bool()> is_abandoned_;
  bool grad_mode_ = false;  ///< The caller's grad mode, then each segment's last. Used if the method takes gradients.
  std::mutex mutex_;
  Reply reply_;
  std::exception_ptr fatal_error_;
  jit::Stack values_;  ///< By slot. A value is released when its last reader takes it.
  std::vector<int> readers_;
  std::vector<Outcome> outcomes_;
};

}  // namespace cleave
