#include "runtime/executor/batcher.h"

#include <cleave/error.h>

#include <algorithm>
#include <ranges>
#include <string_view>
#include <utility>

#include "support/interrupt.h"

namespace cleave {
namespace {

Instant now() {
  return std::chrono::steady_clock::now();
}

Instant after(Duration time) {
  constexpr Duration kNever{1e9};  // The clock's own limit is about 300 years.
  return now() + std::chrono::duration_cast<Instant::duration>(std::min(time, kNever));
}

std::exception_ptr expired() {
  return std::make_exception_ptr(
      DeadlineExceeded("the request's deadline has passed\n  give it a later one, or send fewer requests"));
}

}  // namespace

// No ticket is answered or freed under the mutex: an answer may submit, and freeing a tensor may take Python's GIL.

Batcher::~Batcher() {
  stop(std::make_exception_ptr(Error("the pipeline is closed\n  make a new one")));
  join();
}

void Batcher::join() {
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return !is_starting_; });
  std::thread timer = std::move(timer_);
  lock.unlock();
  if (timer.joinable()) {
    timer.join();
  }
}

bool Batcher::has_room() const {
  return std::ssize(waiting_) + running_ < options_.most_waiting + options_.in_flight;
}

bool Batcher::submit(const std::shared_ptr<Ticket>& ticket, std::optional<Duration> patience) {
  Lock lock(mutex_);
  const Instant deadline = ticket->deadline.value_or(Instant::max());
  const auto can_go_on = [&] { return !patience || refusal_ || ticket->is_answered_ || has_room(); };
  if (!can_go_on() && patience > Duration()) {
    changed_.wait_until(lock, std::min(deadline, after(patience.value_or(Duration()))), can_go_on);
  }
  if (ticket->is_answered_) {
    return true;
  }
  if (refusal_) {
    mark_answered(*ticket);  // By the exception.
    std::rethrow_exception(refusal_);
  }
  if (ticket->deadline && now() >= deadline) {
    mark_answered(*ticket);
    lock.unlock();
    ticket->fail(expired());
    return true;
  }
  if (!can_go_on()) {
    return false;
  }
  if (!ticket->kind.empty()) {
    ticket->due_ = after(options_.max_delay);
  }
  if (ticket->deadline) {
    ticket->expiry_ = expiries_.emplace(deadline, ticket);
  }
  waiting_.push_back(ticket);
  start_ready_batches(lock);
  return true;
}

bool Batcher::mark_answered(Ticket& ticket) {
  if (const auto expiry = std::exchange(ticket.expiry_, std::nullopt)) {
    expiries_.erase(*expiry);
  }
  return !std::exchange(ticket.is_answered_, true);
}

bool Batcher::withdraw(const std::shared_ptr<Ticket>& ticket) {
  if ((ticket->batch_ != nullptr && ticket->runs_to_its_end) || !mark_answered(*ticket)) {
    return false;
  }
  if (ticket->batch_ == nullptr) {
    std::erase(waiting_, ticket);
    changed_.notify_all();
  } else {
    --ticket->batch_->wanted;
  }
  return true;
}

void Batcher::give_up(const std::shared_ptr<Ticket>& ticket, const std::exception_ptr& error) {
  Lock lock(mutex_);
  if (withdraw(ticket)) {
    lock.unlock();
    ticket->fail(error);
  }
}

/// Looks at the kinds in the order of their oldest tickets. Returns null if no batch should start yet.
std::shared_ptr<Batch> Batcher::take_ready_batch() {
  std::vector<std::string_view> seen;
  for (auto first = waiting_.begin(); first != waiting_.end(); ++first) {
    const Ticket& head = **first;
    if (std::ranges::count(seen, head.kind) > 0) {
      continue;
    }
    seen.emplace_back(head.kind);
    Tickets members{*first};
    std::int64_t rows = head.rows;
    bool is_full = head.kind.empty() || rows >= head.most_rows || head.most_members_ == 1;
    for (auto next = first + 1; !is_full && next != waiting_.end(); ++next) {
      if ((*next)->kind != head.kind) {
        continue;
      }
      is_full = rows + (*next)->rows > head.most_rows;
      if (!is_full) {
        members.push_back(*next);
        rows += (*next)->rows;
        is_full = rows == head.most_rows || members.size() == head.most_members_;
      }
    }
    if (!is_full && running_ > 0 && !refusal_ && now() < head.due_) {
      continue;
    }
    const std::size_t count = members.size();
    const auto batch = std::make_shared<Batch>(std::move(members), count);
    for (const std::shared_ptr<Ticket>& member : batch->members) {
      member->batch_ = batch.get();
    }
    std::erase_if(waiting_, [](const std::shared_ptr<Ticket>& each) { return each->batch_ != nullptr; });
    ++batches_[rows];
    return batch;
  }
  return nullptr;
}

void Batcher::start_ready_batches(Lock& lock) {
  if (!std::exchange(is_starting_, true)) {
    for (std::shared_ptr<Batch> batch; running_ < options_.in_flight && (batch = take_ready_batch());) {
      ++running_;
      running_joined_ += batch->members.size() > 1 ? 1 : 0;
      if (batch->members.size() > 1) {
        changed_.notify_all();
      }
      lock.unlock();
      try {
        start_(batch);
      } catch (...) {
        lock.lock();
        end(*batch, std::current_exception(), lock);
        lock.unlock();
      }
      batch.reset();
      lock.lock();
    }
    is_starting_ = false;
    if (refusal_) {
      changed_.notify_all();
    }
  }
  set_alarm();
}

std::vector<std::size_t> Batcher::end(Batch& batch, const std::exception_ptr& error, Lock& lock) {
  const std::size_t count = batch.members.size();
  const bool retries = error && count > 1 && !is_stopped_;
  --running_;
  running_joined_ -= count > 1 ? 1 : 0;
  progress_ = now();
  changed_.notify_all();
  std::vector<std::size_t> open;
  for (std::size_t at = 0; at < count; ++at) {
    Ticket& member = *batch.members[at];
    member.batch_ = nullptr;
    if (retries ? !member.is_answered_ : mark_answered(member)) {
      open.push_back(at);
    }
  }
  if (!error) {
    return open;
  }
  if (retries) {
    for (const std::size_t at : std::views::reverse(open)) {
      batch.members[at]->most_members_ = count / 2;
      batch.members[at]->due_ = {};
      waiting_.push_front(batch.members[at]);
    }
    return {};
  }
  lock.unlock();
  for (const std::size_t at : open) {
    batch.members[at]->fail(error);
  }
  lock.lock();
  return {};
}

std::vector<std::size_t> Batcher::finish(const std::shared_ptr<Batch>& batch, const std::exception_ptr& error) {
  Lock lock(mutex_);
  std::vector<std::size_t> open = end(*batch, error, lock);
  start_ready_batches(lock);
  return open;
}

/// The next deadline, or the time when a batch that has room to start is due.
Instant Batcher::next_alarm() const {
  const Instant expiry = expiries_.empty() ? Instant::max() : expiries_.begin()->first;
  const bool waits_for_time = !waiting_.empty() && running_ < options_.in_flight && !is_starting_;
  return waits_for_time ? std::min(expiry, waiting_.front()->due_) : expiry;
}

void Batcher::set_alarm() {
  if (const Instant next = next_alarm(); next < alarm_ && !is_stopped_) {
    alarm_ = next;
    if (!timer_.joinable()) {
      timer_ = std::thread([this] { keep_time(); });
    }
    timer_wake_.notify_one();
  }
}

void Batcher::keep_time() {
  Lock lock(mutex_);
  while (!is_stopped_) {
    alarm_ = next_alarm();
    if (now() < alarm_) {
      timer_wake_.wait_until(lock, std::min(alarm_, after(Duration::max())));
    } else if (!expiries_.empty() && expiries_.begin()->first <= now()) {
      std::shared_ptr<Ticket> ticket = std::move(expiries_.extract(expiries_.begin()).mapped());
      ticket->expiry_.reset();
      const bool is_given_up = withdraw(ticket);
      lock.unlock();
      if (is_given_up) {
        ticket->fail(expired());
      }
      ticket.reset();
      lock.lock();
    } else {
      start_ready_batches(lock);
    }
  }
}

bool Batcher::drain(Duration patience) {
  constexpr std::chrono::milliseconds kBetweenLooks{50};
  Lock lock(mutex_);
  if (!refusal_) {
    refusal_ = std::make_exception_ptr(Error("the pipeline is closed\n  make a new one"));
  }
  changed_.notify_all();
  progress_ = now();
  start_ready_batches(lock);
  const auto is_drained = [&] { return waiting_.empty() && running_joined_ == 0 && !is_starting_; };
  while (!is_drained() && now() - progress_ < patience) {
    check_interrupt();
    changed_.wait_for(lock, kBetweenLooks);
  }
  return is_drained();
}

void Batcher::stop(const std::exception_ptr& error) {
  Lock lock(mutex_);
  if (std::exchange(is_stopped_, true)) {
    return;
  }
  refusal_ = error;
  const std::deque<std::shared_ptr<Ticket>> failed = std::exchange(waiting_, {});
  for (const std::shared_ptr<Ticket>& ticket : failed) {
    mark_answered(*ticket);
  }
  changed_.notify_all();
  timer_wake_.notify_one();
  lock.unlock();
  for (const std::shared_ptr<Ticket>& ticket : failed) {
    ticket->fail(error);
  }
}

bool Batcher::is_idle() const {
  const std::scoped_lock lock(mutex_);
  return running_ == 0 && waiting_.empty();
}

Batcher::Counters Batcher::counters() const {
  const std::scoped_lock lock(mutex_);
  return {std::ssize(waiting_), running_, batches_};
}

}  // namespace cleave
