#include "runtime/executor/scheduler.h"

#include <cleave/error.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <utility>

#include "support/interrupt.h"

namespace cleave {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kBetweenInterrupts{50};
constexpr std::size_t kMostLaps = 4096;
constexpr int kLooksInATimeout = 10;
/// A worker waits for further requests to run together for this share of the segment's last run, or at first this long.
constexpr double kShareSpentGathering = 1.0 / 32;
constexpr Duration kFirstGathering{0.002};

std::exception_ptr closed() {
  return std::make_exception_ptr(Error("the pipeline is closed\n  make a new one"));
}

}  // namespace

/// Shared with the workers. No job runs or is freed under the mutex, as freeing a tensor may take Python's GIL.
struct Scheduler::State {
  struct Request {
    std::shared_ptr<Job> job;
    std::vector<std::size_t> missing;     ///< For each segment, how many of its predecessors have yet to end.
    std::size_t left;                     ///< The segments of this process that have yet to end.
    std::optional<std::size_t> parked{};  ///< An `in_turn` segment that waits only for earlier requests.
  };

  /// Work that a running segment has handed to a helper, and waits for.
  struct Errand {
    const std::function<void()>& work;
    std::condition_variable& wake_owner;
    std::exception_ptr error{};
    bool is_done = false;
  };

  /// A request's number and a segment.
  using Turn = std::pair<std::int64_t, std::size_t>;

  struct Worker {
    std::map<Turn, Errand*> ready;  ///< Null stands for the segment itself.
    std::condition_variable wake;
    std::optional<std::size_t> running;
    Clock::time_point since;
    Duration gathering = kFirstGathering;
  };

  /// What this thread runs, if it is a worker.
  struct Current {
    State* state;
    Worker* worker;
    Turn turn;
  };
  static thread_local Current current;

  State(std::vector<SegmentRule> all, std::int64_t most) : rules(std::move(all)), in_flight(most), next(rules.size()) {
    for (std::size_t segment = 0; segment < rules.size(); ++segment) {
      const SegmentRule& rule = rules[segment];
      for (const std::size_t worker : rule.workers) {
        workers.try_emplace(worker);
      }
      for (const std::size_t helper : rule.helpers) {
        workers.try_emplace(helper);
      }
      counters.emplace_back(rule.workers.size());
      missing.push_back(rule.after.size());
      if (!rule.workers.empty()) {
        for (const std::size_t earlier : rule.after) {
          next[earlier].push_back(segment);
        }
        if (rule.in_turn) {
          last_in_turn = segment;
        }
        ++own_segments;
      }
    }
  }

  [[nodiscard]] std::size_t replica_of(std::int64_t request, std::size_t segment) const {
    return static_cast<std::size_t>(request) % rules[segment].workers.size();
  }

  void enqueue(std::int64_t request, std::size_t segment) {
    Worker& worker = workers.at(rules[segment].workers[replica_of(request, segment)]);
    worker.ready.emplace(Turn(request, segment), nullptr);
    worker.wake.notify_one();
  }

  /// Marks a segment as ended and queues those that became ready. The caller holds the job, so it is not freed here.
  void complete(std::int64_t number, std::size_t segment) {
    const auto found = requests.find(number);
    if (found == requests.end()) {
      return;
    }
    Request& request = found->second;
    for (const std::size_t later : next[segment]) {
      if (--request.missing[later] > 0) {
        continue;
      }
      Counters& own = counters[later][replica_of(number, later)];
      own.most_queued = std::max(own.most_queued, ++own.queued);
      if (rules[later].in_turn && number != turn) {
        request.parked = later;
      } else {
        enqueue(number, later);
      }
    }
    if (segment == last_in_turn) {
      pass_turn();
    }
    progress = Clock::now();
    if (!rules[segment].workers.empty() && --request.left == 0) {
      requests.erase(found);
      changed.notify_all();
    }
  }

  void pass_turn() {
    if (const auto waiting = requests.find(++turn); waiting != requests.end()) {
      if (const std::optional<std::size_t> segment = std::exchange(waiting->second.parked, std::nullopt)) {
        enqueue(turn, *segment);
      }
    }
  }

  void stop(const std::exception_ptr& error, bool is_fault) {
    std::map<std::int64_t, Request> cancelled;
    {
      const std::scoped_lock lock(mutex);
      if (std::exchange(stopped, true)) {
        return;
      }
      refusal = error;
      fault = is_fault ? error : nullptr;
      cancelled.swap(requests);
      for (std::vector<Counters>& segment : counters) {
        for (Counters& own : segment) {
          own.queued = 0;
        }
      }
      for (auto& each : workers) {
        each.second.wake.notify_one();
      }
      stopping.notify_all();
      changed.notify_all();
    }
    for (const auto& each : cancelled) {
      each.second.job->cancel(error);
    }
  }

  void run_errand(Worker& worker, Errand& errand, std::unique_lock<std::mutex>& lock) {
    lock.unlock();
    try {
      errand.work();
    } catch (...) {
      errand.error = std::current_exception();
    }
    lock.lock();
    errand.is_done = true;
    errand.wake_owner.notify_one();
    worker.running.reset();
    progress = Clock::now();
    if (stopped) {
      changed.notify_all();
    }
  }

  /// The requests that join `first` in a segment, with `first` itself. They leave the worker's queue.
  std::vector<std::int64_t> gather(Worker& worker, Turn first, std::unique_lock<std::mutex>& lock) {
    std::vector<std::int64_t> numbers{first.first};
    const std::size_t most = std::min<std::size_t>(rules[first.second].together, in_flight);
    if (most > 1) {
      worker.wake.wait_for(lock, worker.gathering, [&] {
        for (auto each = worker.ready.begin(); each != worker.ready.end() && numbers.size() < most;) {
          const bool joins = each->first.second == first.second && each->second == nullptr;
          if (joins) {
            numbers.push_back(each->first.first);
          }
          each = joins ? worker.ready.erase(each) : std::next(each);
        }
        return stopped || numbers.size() == most;
      });
    }
    return stopped ? std::vector<std::int64_t>() : numbers;
  }

  void run_segment(Worker& worker, Turn first, std::unique_lock<std::mutex>& lock) {
    const std::size_t segment = first.second;
    const std::size_t replica = replica_of(first.first, segment);
    std::vector<std::shared_ptr<Job>> held;
    std::vector<std::pair<std::int64_t, Job*>> jobs;
    Counters& own = counters[segment][replica];
    for (const std::int64_t request : gather(worker, first, lock)) {
      jobs.emplace_back(request, held.emplace_back(requests.at(request).job).get());
      --own.queued;
    }
    current = {this, &worker, first};
    worker.since = Clock::now();
    lock.unlock();
    if (jobs.size() == 1) {
      held.front()->run(first.first, segment, replica);
    } else if (!jobs.empty()) {
      held.front()->run_together(jobs, segment);
    }
    for (const std::shared_ptr<Job>& job : held) {
      if (const std::exception_ptr error = job->fatal_error()) {
        stop(error, /*is_fault=*/true);
      }
    }
    lock.lock();
    const Clock::time_point now = Clock::now();
    own.busy += now - worker.since;
    if (rules[segment].together > 1) {
      worker.gathering = (now - worker.since) * kShareSpentGathering;
    }
    worker.running.reset();
    for (const auto& [request, job] : jobs) {
      latest_runs.push_back({request, segment, replica, worker.since - started, now - started});
      if (latest_runs.size() > kMostLaps) {
        latest_runs.pop_front();
      }
      ++own.requests;
      complete(request, segment);
    }
    if (stopped) {
      changed.notify_all();
    }
    lock.unlock();
    held.clear();
    lock.lock();
  }

  void work(Worker& worker) {
    std::unique_lock lock(mutex);
    while (true) {
      worker.wake.wait(lock, [&] { return stopped || !worker.ready.empty(); });
      if (stopped) {
        return;
      }
      const auto [next_turn, errand] = *worker.ready.begin();
      worker.ready.erase(worker.ready.begin());
      worker.running = next_turn.second;
      worker.since = Clock::now();
      if (errand == nullptr) {
        run_segment(worker, next_turn, lock);
      } else {
        run_errand(worker, *errand, lock);
      }
    }
  }

  std::vector<SegmentRule> rules;
  std::int64_t in_flight;
  std::vector<std::vector<std::size_t>> next;  ///< For each segment, its successors that run in this process.
  std::vector<std::size_t> missing;
  std::size_t own_segments = 0;
  std::size_t last_in_turn = SIZE_MAX;

  std::mutex mutex;
  std::condition_variable changed;  ///< Signals that a request has ended, or that no more are accepted.
  std::map<std::size_t, Worker> workers;
  std::map<std::int64_t, Request> requests;
  std::vector<std::vector<Counters>> counters;
  std::deque<SegmentRun> latest_runs;
  Clock::time_point started = Clock::now();
  std::int64_t submitted = 0;
  std::int64_t turn = 0;
  Clock::time_point progress;
  std::exception_ptr refusal;
  std::exception_ptr fault;
  std::condition_variable stopping;
  bool stopped = false;
};

thread_local Scheduler::State::Current Scheduler::State::current{};

Scheduler::Scheduler(std::vector<SegmentRule> rules, std::int64_t in_flight,
                     const std::function<void(std::size_t)>& prepare)
    : state_(std::make_shared<State>(std::move(rules), in_flight)) {
  try {
    for (auto& [number, worker] : state_->workers) {
      std::packaged_task<void(std::size_t)> start(prepare);
      std::future<void> started = start.get_future();
      threads_.emplace_back([state = state_, start = std::move(start), own = number]() mutable {
        start(own);
        state->work(state->workers.at(own));
      });
      started.get();
    }
  } catch (...) {
    join({});
    throw;
  }
}

Scheduler::~Scheduler() {
  join({});
}

void Scheduler::submit(const std::shared_ptr<Job>& job) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  state.changed.wait(lock, [&] { return state.refusal || std::ssize(state.requests) < state.in_flight; });
  if (state.refusal) {
    std::rethrow_exception(state.refusal);
  }
  const std::int64_t request = state.submitted++;
  state.requests.emplace(request, State::Request{job, state.missing, state.own_segments});
  lock.unlock();
  job->run(request, 0, 0);
  lock.lock();
  state.complete(request, 0);
}

void Scheduler::check_open() const {
  const std::scoped_lock lock(state_->mutex);
  if (state_->refusal) {
    std::rethrow_exception(state_->refusal);
  }
}

void Scheduler::arrive(std::int64_t request, std::size_t segment, std::shared_ptr<Job> fresh,
                       const std::function<void(Job&)>& deliver) {
  State& state = *state_;
  std::shared_ptr<Job> job;
  std::unique_lock lock(state.mutex);
  if (state.stopped) {
    return;
  }
  if (!state.requests.contains(request)) {
    state.requests.emplace(request, State::Request{std::move(fresh), state.missing, state.own_segments});
  }
  job = state.requests.at(request).job;
  lock.unlock();
  deliver(*job);
  lock.lock();
  state.complete(request, segment);
}

void Scheduler::run_on(std::size_t helper, const std::function<void()>& work) {
  const State::Current& own = State::current;
  State::Errand errand{work, own.worker->wake};
  std::unique_lock lock(own.state->mutex);
  State::Worker& other = own.state->workers.at(helper);
  other.ready.emplace(own.turn, &errand);
  other.wake.notify_one();
  // After a stop, work that has started is still waited for, as it uses the caller's stack.
  own.worker->wake.wait(lock,
                        [&] { return errand.is_done || (own.state->stopped && other.ready.erase(own.turn) > 0); });
  const std::exception_ptr error = errand.is_done ? errand.error : own.state->refusal;
  lock.unlock();
  if (error) {
    std::rethrow_exception(error);
  }
}

bool Scheduler::drain(Duration patience) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  if (!state.refusal) {
    state.refusal = closed();
  }
  state.changed.notify_all();
  state.progress = Clock::now();
  while (!state.requests.empty() && Clock::now() - state.progress < patience) {
    check_interrupt();
    state.changed.wait_for(lock, kBetweenInterrupts);
  }
  return state.requests.empty();
}

void Scheduler::stop(const std::exception_ptr& error) {
  state_->stop(error, /*is_fault=*/false);
}

void Scheduler::join(Duration patience) {
  stop(closed());
  if (watchdog_.joinable()) {
    watchdog_.join();
  }
  if (threads_.empty()) {
    return;
  }
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  const auto is_idle = [](const auto& each) { return !each.second.running; };
  state.changed.wait_for(lock, patience, [&] { return std::ranges::all_of(state.workers, is_idle); });
  std::vector<bool> idle;
  std::ranges::transform(state.workers, std::back_inserter(idle), is_idle);
  std::vector<std::thread> threads = std::exchange(threads_, {});
  lock.unlock();
  for (std::size_t i = 0; i < threads.size(); ++i) {
    if (idle[i]) {
      threads[i].join();
    } else {
      threads[i].detach();
    }
  }
}

std::vector<std::vector<Counters>> Scheduler::counters() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->counters;
}

std::vector<SegmentRun> Scheduler::latest_runs() const {
  const std::scoped_lock lock(state_->mutex);
  return {state_->latest_runs.begin(), state_->latest_runs.end()};
}

std::optional<std::size_t> Scheduler::stalled(Duration patience) const {
  const std::scoped_lock lock(state_->mutex);
  for (const auto& [number, worker] : state_->workers) {
    if (worker.running && Clock::now() - worker.since > patience) {
      return worker.running;
    }
  }
  return std::nullopt;
}

void Scheduler::stop_if_stalled(Duration patience, std::function<std::exception_ptr(std::size_t)> describe) {
  watchdog_ = std::thread([this, patience, describe = std::move(describe)] {
    std::unique_lock lock(state_->mutex);
    while (!state_->stopping.wait_for(lock, patience / kLooksInATimeout, [&] { return state_->stopped; })) {
      lock.unlock();
      if (const std::optional<std::size_t> segment = stalled(patience)) {
        state_->stop(describe(*segment), /*is_fault=*/true);
      }
      lock.lock();
    }
  });
}

std::exception_ptr Scheduler::take_fault() {
  const std::scoped_lock lock(state_->mutex);
  return std::exchange(state_->fault, nullptr);
}

}  // namespace cleave
