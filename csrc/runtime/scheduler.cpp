#include "runtime/scheduler.h"

#include <cleave/error.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "core/interrupt.h"

namespace cleave {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kBetweenInterrupts{50};
constexpr std::size_t kMostLaps = 4096;
constexpr int kLooksInATimeout = 10;

std::exception_ptr closed() {
  return std::make_exception_ptr(Error("the pipeline is closed\n  make a new one"));
}

}  // namespace

/// No job runs or is freed under the mutex: freeing a tensor may take Python's lock.
struct Scheduler::State {
  struct Request {
    std::shared_ptr<Job> job;
    std::vector<std::size_t> missing;     ///< For each step, how many that it follows have yet to end.
    std::size_t left;                     ///< The steps of this process that have yet to end.
    std::optional<std::size_t> parked{};  ///< A step that waits for nothing but its turn.
  };

  struct Worker {
    std::set<std::pair<std::int64_t, std::size_t>> ready;
    std::condition_variable wake;
    std::optional<std::size_t> running;
    Clock::time_point since;
  };

  State(std::vector<Duty> all, std::int64_t most) : duties(std::move(all)), in_flight(most), next(duties.size()) {
    for (std::size_t step = 0; step < duties.size(); ++step) {
      const Duty& duty = duties[step];
      std::ranges::for_each(duty.workers, [&](std::size_t worker) { workers.try_emplace(worker); });
      tallies.emplace_back(duty.workers.size());
      missing.push_back(duty.after.size());
      if (!duty.workers.empty()) {
        std::ranges::for_each(duty.after, [&](std::size_t earlier) { next[earlier].push_back(step); });
        last_in_turn = duty.in_turn ? step : last_in_turn;
        ++own_steps;
      }
    }
  }

  [[nodiscard]] std::size_t replica_of(std::int64_t request, std::size_t step) const {
    return static_cast<std::size_t>(request) % duties[step].workers.size();
  }

  void enqueue(std::int64_t request, std::size_t step) {
    Worker& worker = workers.at(duties[step].workers[replica_of(request, step)]);
    worker.ready.emplace(request, step);
    worker.wake.notify_one();
  }

  /// The caller holds the request's job, which is thus not freed here.
  void complete(std::int64_t number, std::size_t step) {
    const auto found = requests.find(number);
    if (found == requests.end()) {
      return;
    }
    Request& request = found->second;
    for (const std::size_t later : next[step]) {
      if (--request.missing[later] > 0) {
        continue;
      }
      Tally& tally = tallies[later][replica_of(number, later)];
      tally.most_queued = std::max(tally.most_queued, ++tally.queued);
      if (duties[later].in_turn && number != turn) {
        request.parked = later;
      } else {
        enqueue(number, later);
      }
    }
    if (step == last_in_turn) {
      pass_turn();
    }
    progress = Clock::now();
    if (!duties[step].workers.empty() && --request.left == 0) {
      requests.erase(found);
      changed.notify_all();
    }
  }

  void pass_turn() {
    if (const auto waiting = requests.find(++turn); waiting != requests.end()) {
      if (const std::optional<std::size_t> step = std::exchange(waiting->second.parked, std::nullopt)) {
        enqueue(turn, *step);
      }
    }
  }

  void work(Worker& worker) {
    std::unique_lock lock(mutex);
    while (true) {
      worker.wake.wait(lock, [&] { return stopped || !worker.ready.empty(); });
      if (stopped) {
        return;
      }
      const auto [request, step] = worker.ready.extract(worker.ready.begin()).value();
      std::shared_ptr<Job> job = requests.at(request).job;
      Tally& tally = tallies[step][replica_of(request, step)];
      --tally.queued;
      worker.running = step;
      worker.since = Clock::now();
      lock.unlock();
      job->run(request, step, replica_of(request, step));
      lock.lock();
      const Clock::time_point now = Clock::now();
      tally.busy += now - worker.since;
      laps.push_back({request, step, replica_of(request, step), worker.since - started, now - started});
      if (laps.size() > kMostLaps) {
        laps.pop_front();
      }
      ++tally.requests;
      worker.running.reset();
      complete(request, step);
      if (stopped) {
        changed.notify_all();
      }
      lock.unlock();
      job.reset();
      lock.lock();
    }
  }

  std::vector<Duty> duties;
  std::int64_t in_flight;
  std::vector<std::vector<std::size_t>> next;  ///< For each step, those of this process that follow it.
  std::vector<std::size_t> missing;
  std::size_t own_steps = 0;
  std::size_t last_in_turn = SIZE_MAX;

  std::mutex mutex;
  std::condition_variable changed;  ///< A request has left, or no more are taken.
  std::map<std::size_t, Worker> workers;
  std::map<std::int64_t, Request> requests;
  std::vector<std::vector<Tally>> tallies;
  std::deque<Lap> laps;
  Clock::time_point started = Clock::now();
  std::int64_t submitted = 0;
  std::int64_t turn = 0;
  Clock::time_point progress;
  std::exception_ptr refusal;
  std::exception_ptr stall;
  std::condition_variable stopping;
  bool stopped = false;
};

Scheduler::Scheduler(std::vector<Duty> duties, std::int64_t in_flight, const std::function<void(std::size_t)>& prepare)
    : state_(std::make_shared<State>(std::move(duties), in_flight)) {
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
  state.requests.emplace(request, State::Request{job, state.missing, state.own_steps});
  lock.unlock();
  job->run(request, 0, 0);
  lock.lock();
  state.complete(request, 0);
}

void Scheduler::arrive(std::int64_t request, std::size_t step, std::shared_ptr<Job> fresh,
                       const std::function<void(Job&)>& deliver) {
  State& state = *state_;
  std::shared_ptr<Job> job;
  std::unique_lock lock(state.mutex);
  if (state.stopped) {
    return;
  }
  if (!state.requests.contains(request)) {
    state.requests.emplace(request, State::Request{std::move(fresh), state.missing, state.own_steps});
  }
  job = state.requests.at(request).job;
  lock.unlock();
  deliver(*job);
  lock.lock();
  state.complete(request, step);
}

bool Scheduler::drain(Duration patience) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  state.refusal = state.refusal ? state.refusal : closed();
  state.changed.notify_all();
  state.progress = Clock::now();
  while (!state.requests.empty() && Clock::now() - state.progress < patience) {
    check_interrupt();
    state.changed.wait_for(lock, kBetweenInterrupts);
  }
  return state.requests.empty();
}

void Scheduler::stop(const std::exception_ptr& error) {
  State& state = *state_;
  std::map<std::int64_t, State::Request> cancelled;
  {
    const std::scoped_lock lock(state.mutex);
    if (std::exchange(state.stopped, true)) {
      return;
    }
    state.refusal = error;
    cancelled.swap(state.requests);
    for (std::vector<Tally>& step : state.tallies) {
      std::ranges::for_each(step, [](Tally& tally) { tally.queued = 0; });
    }
    std::ranges::for_each(state.workers, [](auto& each) { each.second.wake.notify_one(); });
    state.stopping.notify_all();
    state.changed.notify_all();
  }
  std::ranges::for_each(cancelled, [&](const auto& each) { each.second.job->cancel(error); });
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
    idle[i] ? threads[i].join() : threads[i].detach();
  }
}

std::vector<std::vector<Tally>> Scheduler::tallies() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->tallies;
}

std::vector<Lap> Scheduler::laps() const {
  const std::scoped_lock lock(state_->mutex);
  return {state_->laps.begin(), state_->laps.end()};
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
      if (const std::optional<std::size_t> step = stalled(patience)) {
        const std::exception_ptr error = describe(*step);
        lock.lock();
        state_->stall = error;
        lock.unlock();
        stop(error);
      }
      lock.lock();
    }
  });
}

std::exception_ptr Scheduler::take_stall() {
  const std::scoped_lock lock(state_->mutex);
  return std::exchange(state_->stall, nullptr);
}

}  // namespace cleave
