#pragma once

#include <ATen/ThreadLocalState.h>

#include <future>
#include <mutex>

#include "runtime/parcel.h"
#include "runtime/scheduler.h"
#include "runtime/stations.h"

namespace cleave {

/// Gets a request's result, or else its error. It is called once, from any thread.
using Reply = std::function<void(c10::IValue, std::exception_ptr)>;
/// A reply that keeps a promise.
Reply reply_to(std::shared_ptr<std::promise<c10::IValue>> promise);

using Post = std::function<void(std::int64_t rank, Parcel)>;

/// One call's values, as far as one rank has them. A step whose input has failed does not run, and fails likewise. So
/// every step of every request ends, and nothing else has to be told.
class Request final : public Job {
 public:
  /// On rank 0. The steps run with this thread's settings, such as autocast, and without gradients unless the method
  /// takes some.
  Request(std::shared_ptr<const Stations> stations, Post post, jit::Stack arguments, Reply reply);
  /// On the others.
  Request(std::shared_ptr<const Stations> stations, Post post);

  void run(std::int64_t request, std::size_t step, std::size_t replica) override;
  void cancel(const std::exception_ptr& error) override;

  /// Takes in what another rank's step has made.
  void accept(Parcel parcel);

 private:
  struct Outcome {
    Failure failure{};
    Marks marks{};
  };

  /// Waits on `streams` for the steps before, and returns the first of their failures.
  Failure gather(std::size_t step, const Streams& streams, jit::Stack& stack);
  void execute(std::size_t step, const Stations::Replica& replica, jit::Stack& stack);
  [[nodiscard]] std::map<std::int64_t, Parcel> parcels_of(std::size_t step, const jit::Stack& outputs) const;
  void keep(std::size_t slot, c10::IValue& value);
  void answer(c10::IValue result, const std::exception_ptr& error);

  std::shared_ptr<const Stations> stations_;
  Post post_;
  jit::Stack arguments_;
  std::optional<at::ThreadLocalState> settings_;
  Streams callers_;
  bool grad_mode_ = false;  ///< In a method that takes gradients: the caller's, and then as the latest step left it.
  std::mutex mutex_;
  Reply reply_;
  jit::Stack values_;  ///< By slot, for as long as a step has yet to take them.
  std::vector<int> readers_;
  std::vector<Outcome> outcomes_;
};

}  // namespace cleave
