#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

/// A pipeline's queues and workers. They know nothing of LibTorch, so that ThreadSanitizer can see all of them.
namespace cleave {

using Duration = std::chrono::duration<double>;

/// One segment of every request. Segment 0 is the entry, which has no worker and which all others follow.
struct SegmentRule {
  std::vector<std::size_t> after{};    ///< Earlier segments.
  std::vector<std::size_t> workers{};  ///< Requests take them in turn. Empty: the segment runs in another process.
  /// A request runs such segments only once the request before it has run all of its own. They follow one another.
  bool in_turn = false;
};

/// One request's work. Segments that do not follow one another may run at once, and `cancel` may come at any time.
class Job {
 public:
  Job() = default;
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  Job(Job&&) = delete;
  Job& operator=(Job&&) = delete;
  virtual ~Job() = default;

  /// Must not throw. `replica` is the worker's place among the segment's.
  virtual void run(std::int64_t request, std::size_t segment, std::size_t replica) = 0;
  virtual void cancel(const std::exception_ptr& error) = 0;
};

struct Counters {
  std::int64_t requests = 0;
  Duration busy{};
  std::int64_t queued = 0;
  std::int64_t most_queued = 0;
};

/// When a segment ran, from the scheduler's start.
struct SegmentRun {
  std::int64_t request = 0;
  std::size_t segment = 0;
  std::size_t replica = 0;
  Duration start{};
  Duration end{};
};

/// Takes each request through all the segments, and gives a worker the oldest request's first. Threads may share one.
class Scheduler {
 public:
  /// Each worker first calls `prepare` with its number, one after another. What that throws is thrown here.
  Scheduler(std::vector<SegmentRule> rules, std::int64_t in_flight, const std::function<void(std::size_t)>& prepare);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  Scheduler(Scheduler&&) = delete;
  Scheduler& operator=(Scheduler&&) = delete;
  ~Scheduler();

  /// Waits until fewer than `in_flight` requests are under way, and runs the entry. Throws if it takes no more.
  void submit(const std::shared_ptr<Job>& job);

  /// Notes that another process has run a segment. `deliver` gets the request's job, which is `fresh` if this is the
  /// first that is heard of it. No number may be left out.
  void arrive(std::int64_t request, std::size_t segment, std::shared_ptr<Job> fresh,
              const std::function<void(Job&)>& deliver);

  /// Takes no more requests, and waits for the others. False, if `patience` went by with no segment ending.
  bool drain(Duration patience);

  /// Cancels all requests with the error, which later ones get too. A segment that is running goes on to its end.
  void stop(const std::exception_ptr& error);

  /// Stops, and waits for the workers. One that is still in its segment after `patience` is left to end by itself.
  /// Only one thread at a time may call it.
  void join(Duration patience);

  /// For each segment, for each of its workers.
  [[nodiscard]] std::vector<std::vector<Counters>> counters() const;

  /// The latest few thousand, in the order in which they ended.
  [[nodiscard]] std::vector<SegmentRun> latest_runs() const;

  /// A segment that has been running for longer than `patience`.
  [[nodiscard]] std::optional<std::size_t> stalled(Duration patience) const;

  /// From now on, a segment that runs for longer than `patience` stops the scheduler, with the error that `describe`
  /// makes.
  void stop_if_stalled(Duration patience, std::function<std::exception_ptr(std::size_t segment)> describe);

  /// That error, once.
  std::exception_ptr take_stall();

 private:
  struct State;

  std::shared_ptr<State> state_;
  std::vector<std::thread> threads_;
  std::thread watchdog_;
};

}  // namespace cleave
