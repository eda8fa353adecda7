#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "runtime/executor/scheduler.h"

namespace cleave {

using Instant = std::chrono::steady_clock::time_point;

class Batcher;
struct Batch;

/// One request, from its submission until it is answered.
class Ticket : Immovable {
 public:
  virtual ~Ticket() = default;

  /// Answers it with an error. The batcher calls this at most once, and never under its lock.
  virtual void fail(const std::exception_ptr& error) = 0;

  /// For the thread that submits it, once no other can give it up.
  [[nodiscard]] bool is_answered() const { return is_answered_; }

  std::string kind{};  ///< Only tickets of one kind join. One without a kind runs alone.
  std::int64_t rows = 1;
  std::int64_t most_rows = 1;  ///< In a batch that it is the first of.
  std::optional<Instant> deadline{};
  bool runs_to_its_end = false;  ///< Once started, it is not given up: it changes the module's state.

 private:
  friend class Batcher;

  bool is_answered_ = false;
  Instant due_{};                        ///< When it stops waiting for others to join.
  std::size_t most_members_ = SIZE_MAX;  ///< Lowered each time that its batch fails.
  Batch* batch_ = nullptr;               ///< While it runs.
  std::optional<std::multimap<Instant, std::shared_ptr<Ticket>>::iterator> expiry_{};
};

struct Batch {
  std::vector<std::shared_ptr<Ticket>> members;
  std::atomic<std::size_t> wanted;  ///< The members that have not been given up. At 0, the work can be dropped.
};

/// The queue in front of a pipeline. It limits the batches in flight, joins waiting requests into batches, and gives up
/// those that expire or are cancelled. Like the scheduler, it has no LibTorch. Thread-safe.
///
/// A batch starts when there is room for one, and it is full, or its first request has waited for `max_delay`, or
/// nothing else is in flight. A batch that fails is run again in halves, so that in the end a request fails alone.
class Batcher : Immovable {
 public:
  struct Options {
    std::int64_t in_flight = 1;
    std::int64_t most_waiting = 0;
    Duration max_delay{};
  };

  struct Counters {
    std::int64_t waiting = 0;
    std::int64_t in_flight = 0;
    std::map<std::int64_t, std::int64_t> batches{};  ///< How many have started, by their rows.
  };

  /// Starts a batch, for which `finish` must later be called, unless this throws. Batches start one at a time, in
  /// order.
  using Start = std::function<void(const std::shared_ptr<Batch>&)>;

  Batcher(Options options, Start start) : options_(options), start_(std::move(start)) {}
  ~Batcher();

  /// Waits up to `patience` for room, and returns false if none came. Without a patience it takes the ticket even so.
  /// A ticket that expires meanwhile is answered, and counts as taken. Throws after `drain` or `stop`.
  bool submit(const std::shared_ptr<Ticket>& ticket, std::optional<Duration> patience);

  /// Answers a ticket with an error, unless it has its answer or must run to its end. It need not be submitted yet.
  void give_up(const std::shared_ptr<Ticket>& ticket, const std::exception_ptr& error);

  /// Ends a batch. Returns the indices of the members that the caller must answer with the batch's result, if any.
  std::vector<std::size_t> finish(const std::shared_ptr<Batch>& batch, const std::exception_ptr& error);

  /// Refuses new tickets, and waits until none can start any more. Returns false if no batch ends within `patience`.
  bool drain(Duration patience);

  /// Fails the waiting tickets with `error`, which `submit` throws from then on.
  void stop(const std::exception_ptr& error);

  /// After `stop`, waits until `start` is called no more, and no timer runs. Not for a thread that answers a ticket.
  void join();

  /// Whether a ticket would start at once, and alone.
  [[nodiscard]] bool is_idle() const;
  [[nodiscard]] Counters counters() const;

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Tickets = std::vector<std::shared_ptr<Ticket>>;

  [[nodiscard]] bool has_room() const;
  /// Returns false if the ticket already has its answer. The caller holds a reference to it.
  bool mark_answered(Ticket& ticket);
  bool withdraw(const std::shared_ptr<Ticket>& ticket);
  std::shared_ptr<Batch> take_ready_batch();
  void start_ready_batches(Lock& lock);
  std::vector<std::size_t> end(Batch& batch, const std::exception_ptr& error, Lock& lock);
  [[nodiscard]] Instant next_alarm() const;
  void set_alarm();
  void keep_time();

  Options options_;
  Start start_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;  ///< Signals room, the end of a batch, or a refusal.
  std::deque<std::shared_ptr<Ticket>> waiting_;
  std::multimap<Instant, std::shared_ptr<Ticket>> expiries_;
  std::int64_t running_ = 0;
  std::int64_t running_joined_ = 0;  ///< Those with several members, which may come back.
  std::map<std::int64_t, std::int64_t> batches_;
  bool is_starting_ = false;  ///< Some thread is in `start_ready_batches`.
  std::exception_ptr refusal_;
  bool is_stopped_ = false;
  Instant progress_{};

  std::thread timer_;  ///< Started by the first deadline or delay.
  std::condition_variable timer_wake_;
  Instant alarm_ = Instant::max();
};

}  // namespace cleave
