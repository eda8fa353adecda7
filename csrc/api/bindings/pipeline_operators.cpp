// The operators behind torch_cleave.Pipeline. Python holds a pipeline by an integer handle. An object would be
// destroyed with the GIL held, and so wait forever for workers that need the GIL to free tensors.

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
  void put(std::int64_t ticket, IValue result, const std::exception_ptr& error) {
    const std::scoped_lock lock(mutex_);
    letters_.push_back({ticket, std::move(result), error});
    changed_.notify_one();
  }

  /// Blocks until there is a reply. Returns its ticket, and whether it failed with a cleave::Error.
  std::tuple<std::int64_t, bool> wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !letters_.empty(); });
    bool is_own = false;
    try {
      if (letters_.front().error) {
        std::rethrow_exception(letters_.front().error);
      }
    } catch (const std::exception& error) {
      is_own = dynamic_cast<const Error*>(&error) != nullptr;
    }
    return {letters_.front().ticket, is_own};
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

}  // namespace

TORCH_LIBRARY_FRAGMENT(cleave, library) {
  library.def("_own_file(str path) -> str", [](const std::string& path) { return own_file(path).string(); });
  library.def(
      "_open_pipeline(Any module, str method, int? in_flight, int micro_batches, float timeout, str[] groups) -> (int, "
      "int, int)",
      [](const IValue& module, const std::string& method, std::optional<std::int64_t> in_flight,
         std::int64_t micro_batches, double timeout, const std::vector<std::string>& groups) {
        const std::shared_ptr<Engine> engine =
            start_engine(module.toModule(), {method, in_flight, micro_batches, timeout, groups});
        return std::tuple(PipelineRegistry::instance().add({engine}), engine->rank(), engine->in_flight());
      });
  library.def("_submit(int pipeline, int ticket, Any inputs) -> ()",
              [](std::int64_t handle, std::int64_t ticket, const IValue& inputs) {
                const Open open = find(handle);
                guarded("submit the request", [&] {
                  open.engine->submit(inputs.toTupleRef().elements().vec(),
                                      [mailbox = open.mailbox, ticket](IValue result, const std::exception_ptr& error) {
                                        mailbox->put(ticket, std::move(result), error);
                                      });
                });
              });
  library.def("_wait_for_reply(int pipeline) -> (int, bool)",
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
