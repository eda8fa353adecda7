#include "runtime/transport/rendezvous.h"

#define USE_C10D_GLOO  // Without it, the header of ProcessGroupGloo is empty.

#include <c10/util/env.h>

#include <c10/util/hash.h>
#include <atomic>
#include <map>
#include <mutex>
#include <random>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "support/fail.h"
#include "support/interrupt.h"
#include "support/text.h"

namespace cleave {
namespace {

using Clock = std::chrono::steady_clock;
using Store = c10::intrusive_ptr<c10d::Store>;
using std::chrono::milliseconds;

constexpr std::string_view kHowToStart = "start it with torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT";

std::string variable(const char* name) {
  const std::optional<std::string> value = c10::utils::get_env(name);
  if (!value) {
    fail("the split is for several ranks, and {} is not set\n  {}", name, kHowToStart);
  }
  return *value;
}

std::int64_t number_in(const char* name, std::int64_t most) {
  const std::int64_t number = parse_integer(variable(name)).value_or(-1);
  if (number < 0 || number > most) {
    fail("{} is '{}', which is no number from 0 to {}\n  {}", name, variable(name), most, kHowToStart);
  }
  return number;
}

/// The job's TCP store. It is never closed, or ranks could meet for a second pipeline in a store that is closing.
Store store_of_the_job(std::int64_t rank, milliseconds timeout) {
  static std::mutex mutex;
  static auto* const stores = new std::map<std::string, Store>();
  const std::string host = variable("MASTER_ADDR");
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(number_in("MASTER_PORT", UINT16_MAX));
  options.isServer = rank == 0 && c10::utils::get_env("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.waitWorkers = false;
  options.timeout = timeout;
  options.multiTenant = true;  // The user's own process group may listen on the same port.
  options.useLibUV = c10::utils::get_env("USE_LIBUV") != "0";
  const std::string address = fmt::format("{}:{}", host, options.port);
  const std::scoped_lock lock(mutex);
  Store& store = (*stores)[address];
  try {
    if (!store) {
      store = Store(c10::make_intrusive<c10d::TCPStore>(host, options));
    }
  } catch (const std::exception& error) {
    fail("rank 0 {} at {}: {}\n  check MASTER_ADDR and MASTER_PORT, and that all ranks were started",
         options.isServer ? "cannot listen" : "does not answer", address, root_cause(error.what()));
  }
  return store;
}

/// The ranks' part of the job's store, for one pipeline.
///
/// torchrun keeps the store when it restarts the ranks, and its restart count can differ between nodes. So each rank
/// posts a random token, and rank 0 answers each with its own. Rank 0's token then prefixes this attempt's keys, which
/// keeps them apart from those of earlier attempts.
class Meeting {
 public:
  Meeting(Store lobby, std::int64_t rank, std::int64_t size) : lobby_(std::move(lobby)), rank_(rank), size_(size) {}

  /// Returns false if rank 0 does not answer in time.
  bool join(Clock::time_point deadline) {
    std::random_device random;
    token_ = fmt::format("{:08x}{:08x}", random(), random());
    if (rank_ != 0) {
      lobby_->set(fmt::format("token/{}", rank_), token_);
      if (!appears_in(*lobby_, "answer/" + token_, deadline)) {
        return false;
      }
      token_ = lobby_->get_to_str("answer/" + token_);
    }
    store = c10::make_intrusive<c10d::PrefixStore>(token_, lobby_);
    return true;
  }

  bool appears(const std::string& key, Clock::time_point deadline) { return appears_in(*store, key, deadline); }

  Store store;

 private:
  bool appears_in(c10d::Store& place, const std::string& key, Clock::time_point deadline) {
    while (!place.check({key})) {
      if (Clock::now() > deadline) {
        return false;
      }
      check_interrupt();
      answer_tokens();
      std::this_thread::sleep_for(milliseconds(10));
    }
    return true;
  }

  void answer_tokens() {
    for (std::int64_t other = 1; rank_ == 0 && other < size_; ++other) {
      if (const std::string key = fmt::format("token/{}", other); lobby_->check({key})) {
        lobby_->set("answer/" + lobby_->get_to_str(key), token_);
      }
    }
  }

  Store lobby_;
  std::int64_t rank_;
  std::int64_t size_;
  std::string token_;
};

std::string did_not_join(std::int64_t rank, Duration timeout) {
  return fmt::format("rank {} did not join within {}\n  see its own output, or give a longer timeout", rank,
                     format_seconds(timeout.count()));
}

/// Returns the first problem, or "", alike on all ranks. Each rank's card holds its plan's hash and any complaint.
std::string compare_cards(Meeting& meeting, std::int64_t size, Duration timeout) {
  const auto deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout);
  std::string first;
  for (std::int64_t rank = 0; rank < size; ++rank) {
    const std::string key = fmt::format("card/{}", rank);
    if (!meeting.appears(key, deadline)) {
      return did_not_join(rank, timeout);
    }
    const std::string handshake = meeting.store->get_to_str(key);
    const std::string hash = handshake.substr(0, handshake.find(' '));
    if (rank == 0) {
      first = hash;
    }
    if (hash != first) {
      return fmt::format(
          "the files of rank 0 and rank {} are from different plans\n  give each rank its file of one split", rank);
    }
    if (handshake.size() > hash.size() + 1) {
      return handshake.substr(hash.size() + 1);
    }
  }
  return {};
}

}  // namespace

std::optional<std::int64_t> rank_from_environment() {
  return c10::utils::has_env("RANK") ? std::optional(number_in("RANK", INT32_MAX)) : std::nullopt;
}

c10::intrusive_ptr<c10d::Backend> meet_ranks(const Handshake& handshake, Duration timeout) {
  static std::atomic<int> meetings = 0;
  const std::int64_t size = number_in("WORLD_SIZE", INT32_MAX);
  const std::int64_t rank = number_in("RANK", size - 1);
  const auto limit = std::chrono::ceil<milliseconds>(timeout);
  Meeting meeting(
      c10::make_intrusive<c10d::PrefixStore>(fmt::format("cleave/{}", meetings++), store_of_the_job(rank, limit)), rank,
      size);
  if (!meeting.join(Clock::now() + limit)) {
    throw Error(did_not_join(0, timeout));
  }
  const Store store = meeting.store;

  std::string complaint;
  if (size != handshake.ranks) {
    complaint = fmt::format("the split is for {} ranks, and WORLD_SIZE is {}\n  start one process for each",
                            handshake.ranks, size);
  } else if (handshake.rank.value_or(rank) != rank) {
    complaint =
        fmt::format("rank {} has the file of rank {}\n  give each rank its own", rank, handshake.rank.value_or(rank));
  }
  store->set(fmt::format("card/{}", rank), c10::sha1(handshake.plan).str() + " " + complaint);
  if (const std::string fault = compare_cards(meeting, size, timeout); !fault.empty()) {
    if (store->add("refusals", 1) == size) {
      store->set("refused", "");
    }
    // Rank 0 may host the store, so it waits briefly for the other ranks to read why the meeting failed.
    meeting.appears("refused", Clock::now() + std::chrono::seconds(rank == 0 ? 2 : 0));
    throw Error(fault);
  }
  return c10::make_intrusive<c10d::ProcessGroupGloo>(c10::make_intrusive<c10d::PrefixStore>("gloo", store),
                                                     static_cast<int>(rank), static_cast<int>(size),
                                                     c10d::ProcessGroupGloo::Options::create_default(limit));
}

}  // namespace cleave
