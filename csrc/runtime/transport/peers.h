#pragma once

#include <condition_variable>
#include <deque>
#include <list>

#include "runtime/executor/scheduler.h"
#include "runtime/transport/channel.h"
#include "support/immovable.h"

namespace cleave {

/// A rank's connections to all the others, each with a thread that sends and one that receives.
///
/// Every rank watches every other. The first to find a rank dead or silent tells the rest, so that all errors name the
/// rank at fault, and not a rank that shut down in response.
class Peers : Immovable {
 public:
  /// Callbacks from this class's threads. None is called after `close` has returned.
  struct Handlers {
    std::function<void(const Message&)> segment;
    std::function<void(const std::string&)> fault;  ///< Gets the reason why the pipeline failed, at most once.
    std::function<std::string()> stall;             ///< Polled. Describes a stalled segment, or returns "".
  };

  /// `device_backend(from, to)` returns the device backend for messages from one rank to another.
  Peers(const c10::intrusive_ptr<c10d::Backend>& gloo, const std::function<DeviceBackend(int, int)>& device_backend,
        Duration timeout);
  ~Peers();

  void start(Handlers handlers);

  /// Queues a message without blocking. Messages to one rank arrive in order.
  void send(std::int64_t rank, Message message);

  /// Fails the pipeline on all ranks with this error, unless it has already failed or closed.
  void report(const std::string& fault);

  /// Waits until rank 0 has closed, or there is a fault.
  void wait_for_the_end();

  /// Tells the other ranks that this one has closed, and joins the threads. Returns the fault, or "" if there was none.
  std::string close();

 private:
  using Clock = std::chrono::steady_clock;

  struct Peer {
    Peer(const c10::intrusive_ptr<c10d::Backend>& gloo, int peer, DeviceBackend to, DeviceBackend from)
        : rank(peer), out(gloo, peer, std::move(to)), in(gloo, peer, std::move(from)) {}

    int rank;
    Channel out;
    Channel in;
    std::deque<Message> queue;
    std::condition_variable wake;
    Clock::time_point heard;
  };

  /// Replaces all queued messages with a final goodbye or fault. Returns false if the pipeline had already ended.
  bool say_last(const Message& words);
  void keep_sending(Peer& peer);
  void keep_receiving(Peer& peer);
  void keep_watch();

  int rank_;
  Duration timeout_;
  Handlers handlers_;
  std::list<Peer> peers_;
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t running_ = 0;
  bool ended_ = false;
  std::string fault_;
};

}  // namespace cleave
