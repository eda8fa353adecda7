#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "support/immovable.h"

/// A pipeline's queues and worker threads. They do not use LibTorch, so ThreadSanitizer can check all of their code.
namespace cleave {

using Duration = std::chrono::duration<double>;

/// When and where one segment runs. Segment 0 is the entry: it has no worker, and all other segments follow it.
struct SegmentRule {
  std::vector<std::size_t> after{};    ///< The segments that must end before this one starts.
  std::vector<std::size_t> workers{};  ///< Used round-robin. Empty if the segment runs in another process.
  /// If set, the segment waits until the previous request has run all its `in_turn` segments. These must form a chain.
  bool in_turn = false;
  std::vector<std::size_t> helpers{};  ///< The workers that it may hand work to, with `Scheduler::run_on`.
  /// The most requests that its one worker takes at once, for `Job::run_together`. It waits a moment for that many.
  std::size_t together = 1;
};

/// One request's work. Segments that do not follow one another may run at once, and `cancel` may come at any time.
class Job : Immovable {
 public:
  virtual ~Job() = default;

  /// Runs one segment, and must not throw. `replica` is the worker's index in the segment's `SegmentRule::workers`.
  virtual void run(std::int64_t request, std::size_t segment, std::size_t replica) = 0;
  /// Runs one segment for several jobs, each with its request's number. The first of them gets this call.
  virtual void run_together(std::span<const std::pair<std::int64_t, Job*>> jobs, std::size_t segment) {
    for (const auto& [request, job] : jobs) {
      job->run(request, segment, 0);
    }
  }
  virtual void cancel(const std::exception_ptr& error) = 0;

  /// An error after which no request can succeed, or null. The scheduler asks after each segment, and stops if need be.
  [[nodiscard]] virtual std::exception_ptr fatal_error() { return nullptr; }
};

struct Counters {
  std::int64_t requests = 0;
  Duration busy{};
  std::int64_t queued = 0;
  std::int64_t most_queued = 0;
};

/// One run of a segment. The times are measured from the scheduler's start.
struct SegmentRun {
  std::int64_t request = 0;
  std::size_t segment = 0;
  std::size_t replica = 0;
  Duration start{};
  Duration end{};
};

/// Runs all segments of each request on worker threads. A worker serves the oldest ready request first. Thread-safe.
class Scheduler : Immovable {
 public:
  /// Starts the workers one at a time. Each first calls `prepare` with its number; an exception from it is rethrown.
  Scheduler(std::vector<SegmentRule> rules, std::int64_t in_flight, const std::function<void(std::size_t)>& prepare);
  ~Scheduler();

  /// Waits until fewer than `in_flight` requests are open, then runs the entry segment. Throws after `drain` or `stop`.
  void submit(const std::shared_ptr<Job>& job);

  /// Throws what `submit` would.
  void check_open() const;

  /// Records that another process has run a segment, and calls `deliver` with the request's job. `fresh` becomes that
  /// job if the request is new here. Every request number must arrive sooner or later, or `in_turn` segments stall.
  void arrive(std::int64_t request, std::size_t segment, std::shared_ptr<Job> fresh,
              const std::function<void(Job&)>& deliver);

  /// For a job, while a worker runs it: has one of the segment's `helpers` do `work`, and waits for that. The helper
  /// takes it in the request's turn among its own segments. Throws what `work` throws, or the error of a `stop`.
  static void run_on(std::size_t helper, const std::function<void()>& work);

  /// Refuses new requests and waits for the open ones. Returns false if no segment ends for as long as `patience`.
  bool drain(Duration patience);

  /// Cancels all open requests with `error`, which `submit` throws from then on. Running segments run to their end.
  void stop(const std::exception_ptr& error);

  /// Stops the scheduler and joins the workers. A worker that is still running a segment after `patience` is detached.
  /// Only one thread at a time may call this.
  void join(Duration patience);

  /// Statistics, indexed by segment and then by replica.
  [[nodiscard]] std::vector<std::vector<Counters>> counters() const;

  /// The latest few thousand segment runs, in the order in which they ended.
  [[nodiscard]] std::vector<SegmentRun> latest_runs() const;

  /// Returns a segment that has been running for longer than `patience`, if there is one.
  [[nodiscard]] std::optional<std::size_t> stalled(Duration patience) const;

  /// Starts a watchdog that calls `stop` with the error from `describe` if a segment runs longer than `patience`.
  void stop_if_stalled(Duration patience, std::function<std::exception_ptr(std::size_t segment)> describe);

  /// Returns and clears the error with which the watchdog or a job stopped the scheduler. Null if there is none.
  std::exception_ptr take_fault();

 private:
  struct State;

  std::shared_ptr<State> state_;
  std::vector<std::thread> threads_;
  std::thread watchdog_;
};

}  // namespace cleave
