#include "runtime/transport/peers.h"

#include <fmt/format.h>

#include <algorithm>

#include "support/interrupt.h"
#include "support/text.h"

namespace cleave {
namespace {

using Kind = Message::Kind;

constexpr Duration kBetweenLooks{0.05};
constexpr Duration kToDeliverAFault{2};
constexpr int kBeatsInATimeout = 4;

bool is_last(const Message& message) {
  return message.kind == Kind::kGoodbye || message.kind == Kind::kFault;
}

}  // namespace

Peers::Peers(const c10::intrusive_ptr<c10d::Backend>& gloo,
             const std::function<DeviceBackend(int, int)>& device_backend, Duration timeout)
    : rank_(gloo->getRank()), timeout_(timeout) {
  for (int peer = 0; peer < gloo->getSize(); ++peer) {
    if (peer != rank_) {
      peers_.emplace_back(gloo, peer, device_backend(rank_, peer), device_backend(peer, rank_));
    }
  }
}

Peers::~Peers() {
  close();
}

void Peers::start(Handlers handlers) {
  const std::scoped_lock lock(mutex_);
  handlers_ = std::move(handlers);
  const auto launch = [&](std::function<void()> work) {
    ++running_;
    threads_.emplace_back([this, work = std::move(work)] {
      work();
      const std::scoped_lock own(mutex_);
      --running_;
      changed_.notify_all();
    });
  };
  for (Peer& peer : peers_) {
    peer.heard = Clock::now();
    launch([&] { keep_sending(peer); });
    launch([&] { keep_receiving(peer); });
  }
  launch([&] { keep_watch(); });
}

void Peers::send(std::int64_t rank, Message message) {
  const std::scoped_lock lock(mutex_);
  if (Peer& peer = *std::ranges::find(peers_, rank, &Peer::rank); !ended_) {
    peer.queue.push_back(std::move(message));
    peer.wake.notify_one();
  }
}

bool Peers::say_last(const Message& words) {
  std::vector<std::deque<Message>> dropped;  // Freed after unlocking, as freeing a tensor may take the GIL.
  const std::scoped_lock lock(mutex_);
  if (std::exchange(ended_, true)) {
    return false;
  }
  fault_ = words.text;
  for (Peer& peer : peers_) {
    dropped.push_back(std::exchange(peer.queue, {words}));
    peer.wake.notify_one();
  }
  changed_.notify_all();
  return true;
}

void Peers::report(const std::string& fault) {
  if (say_last({.kind = Kind::kFault, .text = fault})) {
    handlers_.fault(fault);
  }
}

void Peers::keep_sending(Peer& peer) {
  try {
    for (bool goes_on = true; goes_on;) {
      Message message;
      std::unique_lock lock(mutex_);
      if (peer.wake.wait_for(lock, timeout_ / kBeatsInATimeout, [&] { return !peer.queue.empty(); })) {
        message = std::move(peer.queue.front());
        peer.queue.pop_front();
      }
      lock.unlock();
      peer.out.send(message);
      goes_on = !is_last(message);
    }
  } catch (const std::exception& error) {
    // If the peer has left, the receiving thread is about to learn why. Give it time to report that better reason.
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kToDeliverAFault, [&] { return ended_; });
    lock.unlock();
    report(fmt::format("rank {} cannot send to rank {}: {}\n  start all ranks again", rank_, peer.rank,
                       root_cause(error.what())));
  }
}

void Peers::keep_receiving(Peer& peer) {
  for (bool goes_on = true; goes_on;) {
    Message message;
    try {
      message = peer.in.receive();
    } catch (const std::exception& error) {
      report(fmt::format(
          "rank {} has died, or its connection is lost: {}\n  see its own output, and start all ranks again", peer.rank,
          root_cause(error.what())));
      return;
    }
    goes_on = !is_last(message);
    {
      const std::scoped_lock lock(mutex_);
      peer.heard = Clock::now();
    }
    if (message.kind == Kind::kSegment) {
      handlers_.segment(message);
    } else if (message.kind == Kind::kFault) {
      report(message.text);
    } else if (message.kind == Kind::kGoodbye) {
      say_last(message);  // Rank 0 starts the goodbyes, and every other rank passes them on.
    }
  }
}

void Peers::keep_watch() {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kBetweenLooks, [&] { return ended_; })) {
    const auto silent =
        std::ranges::find_if(peers_, [&](const Peer& peer) { return Clock::now() - peer.heard > timeout_; });
    lock.unlock();
    if (const std::string stall = silent == peers_.end() ? handlers_.stall() : "it has not answered"; !stall.empty()) {
      report(fmt::format("rank {} has stalled: {} for {}\n  start all ranks again, or give a longer timeout",
                         silent == peers_.end() ? rank_ : silent->rank, stall, format_seconds(timeout_.count())));
    }
    lock.lock();
  }
}

void Peers::wait_for_the_end() {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kBetweenLooks, [&] { return ended_; })) {
    check_interrupt();
  }
}

std::string Peers::close() {
  say_last({Kind::kGoodbye});
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, fault_.empty() ? timeout_ : kToDeliverAFault, [&] { return running_ == 0; });
  std::vector<std::thread> threads = std::exchange(threads_, {});
  std::string fault = fault_;
  lock.unlock();
  for (Peer& peer : peers_) {
    peer.out.abort();
    peer.in.abort();
  }
  std::ranges::for_each(threads, &std::thread::join);
  return fault;
}

}  // namespace cleave
