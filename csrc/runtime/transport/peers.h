#pragma once

#include <condition_variable>
#include <deque>
#include <list>

#include "runtime/executor/scheduler.h"
#include "runtime/transport/channel.h"

namespace cleave {

/// A rank's connections to all the others, each with a thread that sends and one that receives.
///
/// Every rank watches every other. Whichever first finds one dead or silent tells the rest, so that they name that
/// rank, and not the one that left because of it.
class Peers {
 public:
  /// Called from the threads here, and never once `close` has returned.
  struct Handlers {
    std::function<void(const Message&)> segment;
    std::function<void(const std::string&)> fault;  ///< At most once.
    std::function<std::string()> stall;             ///< Asked often. It describes a segment that does not end, if any.
  };

  /// `device_backend` gives the one from a rank to a rank.
  Peers(const c10::intrusive_ptr<c10d::Backend>& gloo, const std::function<DeviceBackend(int, int)>& device_backend,
        Duration timeout);
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  Peers(Peers&&) = delete;
  Peers& operator=(Peers&&) = delete;
  ~Peers();

  void start(Handlers handlers);

  /// Returns at once. Messages to one rank arrive in order.
  void send(std::int64_t rank, Message message);

  /// Ends the run on all ranks with this error, unless it has ended.
  void report(const std::string& fault);

  /// Waits until rank 0 has closed, or there is a fault.
  void wait_for_the_end();

  /// Says goodbye, and ends the threads. Returns the fault, if there was one.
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

  /// Returns whether these were the first last words.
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
