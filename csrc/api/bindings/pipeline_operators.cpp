// The operators behind torch_cleave.Pipeline. Python holds a pipeline by an integer handle. An object would be
// destroyed with the GIL held, and so wait forever for workers that need the GIL to free tensors.

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <condition_variable>
#include <deque>

#include "api/pipeline.h"
#include "support/guard.h"
#include "views/views.h"

namespace cleave {
namespace {

using c10::IValue;

/// A queue of the replies to requests. Workers fill it, and one Python thread empties it.
class Mailbox {
 public:
  /// What cancels a request. It lasts until the request's reply is put, or until `forget`.
  std::stop_token token_for(std::int64_t ticket) {
    const std::scoped_lock lock(mutex_);
    return stops_[ticket].get_token();
  }

  std::stop_source forget(std::int64_t ticket) {
    const std::scoped_lock lock(mutex_);
    auto entry = stops_.extract(ticket);
    return entry ? std::move(entry.mapped()) : std::stop_source(std::nostopstate);
  }

  void put(std::int64_t ticket, IValue result, const std::exception_ptr& error) {
    const std::scoped_lock lock(mutex_);
    stops_.erase(ticket);
    letters_.push_back({ticket, std::move(result), error});
    changed_.notify_one();
  }

  /// Blocks until there is a reply. Returns its ticket, and the name of its error's class if that is one of Cleave's.
  std::tuple<std::int64_t, std::string> wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !letters_.empty(); });
    std::string own;
    try {
      if (letters_.front().error) {
        std::rethrow_exception(letters_.front().error);
      }
    } catch (const Error&) {
      own = "Error";
    } catch (const DeadlineExceeded&) {
      own = "DeadlineExceeded";
    } catch (const std::exception&) {
      own = "";
    }
    return {letters_.front().ticket, own};
  }

  IValue take() {
    std::unique_lock lock(mutex_);
    const Letter letter = std::move(letters_.at(0));
    letters_.pop_front();
    lock.unlock();
    if (letter.error) {
      std::rethrow_exception(letter.error);
    }
    return letter.result;
  }

 private:
  struct Letter {
    std::int64_t ticket;
    IValue result;
    std::exception_ptr error;
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Letter> letters_;
  std::map<std::int64_t, std::stop_source> stops_;
};

struct Open {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Mailbox> mailbox = std::make_shared<Mailbox>();
};

class PipelineRegistry {
 public:
  static PipelineRegistry& instance() {
    static auto* const registry = new PipelineRegistry();
    return *registry;
  }

  std::int64_t add(Open pipeline) {
    const std::scoped_lock lock(mutex_);
    return open_.emplace(++count_, std::move(pipeline)).first->first;
  }

  Open find(std::int64_t handle, bool removes = false) {
    const std::scoped_lock lock(mutex_);
    if (!open_.contains(handle)) {
      fail("the pipeline is closed\n  make a new one");
    }
    return removes ? std::move(open_.extract(handle).mapped()) : open_.at(handle);
  }

 private:
  std::mutex mutex_;
  std::map<std::int64_t, Open> open_;
  std::int64_t count_ = 0;
};

Open find(std::int64_t handle) {
  return PipelineRegistry::instance().find(handle);
}

bool submit_for_python(std::int64_t handle, std::int64_t ticket, const IValue& inputs,
                       std::optional<double> seconds_left, double patience) {
  constexpr double kLongest = 1e9;
  const Open open = find(handle);
  RequestOptions options{.stop = open.mailbox->token_for(ticket)};
  if (seconds_left) {
    options.deadline = std::chrono::steady_clock::now() + std::chrono::duration_cast<Instant::duration>(
                                                              Duration(std::clamp(*seconds_left, 0.0, kLongest)));
  }
  bool is_taken = false;
  const auto forget = c10::make_scope_exit([&] {
    if (!is_taken) {
      open.mailbox->forget(ticket);
    }
  });
  const auto reply = [mailbox = open.mailbox, ticket](IValue result, const std::exception_ptr& error) {
    mailbox->put(ticket, std::move(result), error);
  };
  is_taken = guarded("submit the request", [&] {
    return open.engine->submit(inputs.toTupleRef().elements().vec(), reply, options, Duration(patience));
  });
  return is_taken;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cleave, library) {
  library.def("_own_file(str path) -> str", [](const std::string& path) { return own_file(path).string(); });
  library.def(
      "_open_pipeline(Any module, str method, int? in_flight, int micro_batches, float timeout, str[] groups, "
      "int max_batch, float max_delay, bool rows_are_independent) -> (int, int, int, int, bool)",
      [](const IValue& module, const std::string& method, std::optional<std::int64_t> in_flight,
         std::int64_t micro_batches, double timeout, const std::vector<std::string>& groups, std::int64_t max_batch,
         double max_delay, bool rows_are_independent) {
        const std::shared_ptr<Engine> engine = start_engine(
            module.toModule(),
            {method, in_flight, micro_batches, timeout, groups, max_batch, max_delay, rows_are_independent});
        return std::tuple(PipelineRegistry::instance().add({engine}), engine->rank(), engine->in_flight(),
                          engine->max_batch(), engine->has_state());
      });
  library.def("_submit(int pipeline, int ticket, Any inputs, float? seconds_left, float patience) -> bool",
              &submit_for_python);
  library.def("_cancel_request(int pipeline, int ticket) -> ()",
              [](std::int64_t handle, std::int64_t ticket) { find(handle).mailbox->forget(ticket).request_stop(); });
  library.def("_queue_counters(int pipeline) -> (int, int, int[], int[])", [](std::int64_t handle) {
    const QueueCounters counters = find(handle).engine->queue_counters();
    return std::tuple(counters.waiting, counters.in_flight,
                      c10::fmap(counters.batches, [](const auto& each) { return each.first; }),
                      c10::fmap(counters.batches, [](const auto& each) { return each.second; }));
  });
  library.def("_wait_for_reply(int pipeline) -> (int, str)",
              [](std::int64_t handle) { return find(handle).mailbox->wait(); });
  library.def("_take_reply(int pipeline) -> Any", [](std::int64_t handle) { return find(handle).mailbox->take(); });
  library.def("_end_replies(int pipeline) -> ()",
              [](std::int64_t handle) { find(handle).mailbox->put(-1, {}, nullptr); });
  library.def("_close_pipeline(int pipeline, bool cancels) -> ()", [](std::int64_t handle, bool cancels) {
    if (cancels) {
      find(handle).engine->cancel();
    } else {
      find(handle).engine->close();
    }
  });
  library.def("_drop_pipeline(int pipeline) -> ()",
              [](std::int64_t handle) { PipelineRegistry::instance().find(handle, /*removes=*/true); });
  library.def("_trace(int pipeline) -> str", [](std::int64_t handle) {
    const Open open = find(handle);
    return trace_of(open.engine->plan(), open.engine->latest_runs());
  });
  library.def("_counters(int pipeline) -> Any", [](std::int64_t handle) {
    return IValue(c10::ivalue::Tuple::create(c10::fmap(find(handle).engine->counters(), [](const StageCounters& each) {
      return IValue(c10::ivalue::Tuple::create(
          {each.stage, each.device, each.requests, each.busy_seconds, each.queued, each.most_queued}));
    })));
  });
}

}  // namespace cleave
