#include "runtime/executor/admission.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>

#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

/// Set while a reply runs. A request that it submits must not wait for room, which only this thread may be able to
/// make.
thread_local bool is_replying = false;

/// Collects the results of one request's micro-batches. The last one to finish joins them and sends the reply.
struct Gathering {
  std::mutex mutex;
  Reply reply;
  std::vector<std::int64_t> rows;
  std::vector<c10::IValue> results;
  std::vector<std::exception_ptr> errors;
  Streams callers;
  std::vector<c10::Device> with_streams;
  std::size_t ended = 0;

  void note(std::size_t part, c10::IValue result, const std::exception_ptr& error) {
    std::unique_lock lock(mutex);
    results[part] = std::move(result);
    errors[part] = error;
    if (++ended < rows.size()) {
      return;
    }
    lock.unlock();
    std::erase(errors, nullptr);
    c10::IValue whole;
    try {
      if (errors.empty()) {
        whole = join_batches(results, rows);
      }
      callers.hold(whole);
      Streams::current(with_streams).finish();
    } catch (...) {
      errors.push_back(std::current_exception());
    }
    reply(std::move(whole), errors.empty() ? nullptr : errors.front());
  }
};

}  // namespace

bool has_state(const LoadedPlan& loaded) {
  return std::ranges::any_of(loaded.execution.segments, &ExecutionPlan::Segment::in_turn);
}

Batching Batching::of(const jit::Module& split, const Plan& plan, const PipelineOptions& options, bool has_state) {
  const bool cuts = options.micro_batches > 1;
  const bool is_optional = !cuts && options.max_batch == 0;
  if (!cuts && options.max_batch == 1) {
    return {};
  }
  const char* const key = cuts ? "micro_batches" : "max_batch";
  auto forms = std::make_unique<RequestForms>(split, plan, options.method);
  const std::optional<std::int64_t> planned = forms->planned_rows();
  if (is_optional && planned.value_or(1) == 1) {
    return {};
  }
  std::string refusal;
  if (has_state) {
    refusal = fmt::format(
        "{} draws random numbers, prints, or changes its state or its arguments, which {}\n  leave {} at 1",
        options.method, cuts ? "micro-batches would repeat" : "a batch would do once for several requests", key);
  } else if (const std::string objection = options.rows_are_independent ? "" : forms->objection_to_the_example();
             !objection.empty()) {
    refusal = fmt::format(
        "cannot prove that {} treats the rows of a batch apart: {}\n  leave {} at 1, or set rows_are_independent if "
        "you know that it does",
        options.method, objection, key);
  }
  if (!refusal.empty() && is_optional) {
    TORCH_WARN("requests are not batched, as ", refusal);
    return {};
  }
  if (!refusal.empty()) {
    fail("{}", refusal);
  }
  if (!cuts && planned && *planned < options.max_batch) {
    TORCH_WARN("max_batch is ", options.max_batch, ", and the plan holds batches of ", count_of(*planned, "row"),
               "\n  plan with an example of ", options.max_batch, " rows");
  }
  const std::int64_t wanted = is_optional ? INT64_MAX : options.max_batch;
  return {cuts ? 1 : std::min(wanted, planned.value_or(wanted)), std::move(forms)};
}

/// A request, or one of its micro-batches.
class Admission::Submission final : public Ticket {
 public:
  Submission(Inputs own, Caller from, Reply reply)
      : arguments(std::move(own)), caller(std::move(from)), reply_(std::move(reply)) {}

  void fail(const std::exception_ptr& error) override { answer({}, error); }

  void answer(c10::IValue result, const std::exception_ptr& error) {
    const bool was_replying = std::exchange(is_replying, true);
    std::exchange(reply_, nullptr)(std::move(result), error);
    is_replying = was_replying;
  }

  Inputs arguments;
  Caller caller;
  std::shared_ptr<const RequestForm> form{};
  std::optional<std::stop_callback<std::function<void()>>> on_stop{};

 private:
  Reply reply_;
};

Admission::Admission(std::shared_ptr<const LoadedPlan> loaded, Send post, Scheduler& scheduler, PipelineOptions options,
                     Batching batching, std::int64_t in_flight)
    : loaded_(std::move(loaded)),
      post_(std::move(post)),
      scheduler_(scheduler),
      options_(std::move(options)),
      batching_(std::move(batching)),
      has_state_(has_state(*loaded_)),
      // As many may wait as would fill all the batches in flight, and two more.
      batcher_({in_flight,
                batching_.max_batch > 1 ? std::min<std::int64_t>(batching_.max_batch, INT32_MAX) * (in_flight + 2) : 0,
                Duration(options_.max_delay)},
               [this](const std::shared_ptr<Batch>& batch) { start(batch); }) {}

bool Admission::submit(Inputs arguments, Reply reply, const RequestOptions& options, Duration patience) {
  const std::optional<Duration> wait = is_replying && patience > Duration() ? std::nullopt : std::optional(patience);
  return options_.micro_batches > 1 ? submit_in_parts(std::move(arguments), std::move(reply), options, wait)
                                    : submit_whole(std::move(arguments), std::move(reply), options, wait);
}

bool Admission::submit_whole(Inputs arguments, Reply reply, const RequestOptions& options,
                             std::optional<Duration> patience) {
  Caller caller = Caller::current(*loaded_, arguments);
  const auto ticket = std::make_shared<Submission>(std::move(arguments), std::move(caller), std::move(reply));
  ticket->rows = rows_of(ticket->arguments);
  ticket->deadline = options.deadline;
  ticket->runs_to_its_end = has_state_;
  if (ticket->rows < batching_.max_batch && batching_.max_batch > 1 && !batcher_.is_idle()) {
    const RequestForm* form = (ticket->form = batching_.forms->of(ticket->arguments, /*may_wait=*/false)).get();
    if (form != nullptr && !form->text.empty() && (form->is_proved() || options_.rows_are_independent) &&
        form->passes_checks(ticket->rows)) {
      ticket->kind = kind_of_request(*form, ticket->arguments);
      ticket->most_rows = std::min(batching_.max_batch, form->most_rows);
    }
  }
  if (options.stop.stop_possible()) {
    ticket->on_stop.emplace(options.stop, [self = weak_from_this(), own = std::weak_ptr(ticket)] {
      const std::shared_ptr<Admission> admission = self.lock();
      const std::shared_ptr<Submission> stopped = own.lock();
      if (admission && stopped) {
        admission->batcher_.give_up(stopped, std::make_exception_ptr(Cancelled("the request was cancelled")));
      }
    });
  }
  const bool is_taken = batcher_.submit(ticket, patience);
  if (!is_taken) {
    ticket->on_stop.reset();
  }
  return is_taken || ticket->is_answered();
}

std::optional<BatchMask> Admission::mask_for_parts(const Inputs& arguments, bool may_block) {
  const std::shared_ptr<const RequestForm> form = batching_.forms->of(arguments);
  if (form->is_proved()) {
    const std::int64_t rows = rows_of(arguments);
    const std::int64_t parts = std::min(rows, options_.micro_batches);
    const bool passes = form->passes_checks(rows) && form->passes_checks(rows / parts) &&
                        form->passes_checks((rows + parts - 1) / parts);
    return passes ? std::optional(form->mask) : std::nullopt;
  }
  if (!options_.rows_are_independent || !may_block) {
    return std::nullopt;
  }
  return batch_finder_.find(arguments, [&](const Inputs& trial) {
    const auto promise = std::make_shared<std::promise<c10::IValue>>();
    submit_whole(trial, reply_to(promise), {}, Duration::max());
    return promise->get_future().get();
  });
}

bool Admission::submit_in_parts(Inputs arguments, Reply reply, const RequestOptions& options,
                                std::optional<Duration> patience) {
  const std::optional<BatchMask> mask = mask_for_parts(arguments, patience > Duration());
  if (!mask) {
    return submit_whole(std::move(arguments), std::move(reply), options, patience);
  }
  Batches batches = cut_batch(arguments, *mask, options_.micro_batches);
  const auto gathering = std::make_shared<Gathering>();
  gathering->reply = std::move(reply);
  gathering->with_streams = loaded_->with_streams;
  gathering->callers = Streams::current(loaded_->with_streams);
  gathering->results.resize(batches.rows.size());
  gathering->errors.resize(batches.rows.size());
  gathering->rows = std::move(batches.rows);
  for (std::size_t part = 0; part < batches.inputs.size(); ++part) {
    const auto note = [gathering, part](c10::IValue result, const std::exception_ptr& error) {
      gathering->note(part, std::move(result), error);
    };
    // Once there is room for the first part, the others wait in the queue.
    if (!submit_whole(std::move(batches.inputs[part]), note, options, part == 0 ? patience : std::nullopt)) {
      return false;
    }
  }
  return true;
}

void Admission::start(const std::shared_ptr<Batch>& batch) {
  auto& first = dynamic_cast<Submission&>(*batch->members.front());
  Caller caller = first.caller;
  Inputs arguments;
  if (batch->members.size() == 1) {
    arguments = std::move(first.arguments);  // It will not run again, and the call may free what it was given.
  } else {
    std::vector<const Inputs*> requests;
    for (const std::shared_ptr<Ticket>& member : batch->members) {
      const auto& own = dynamic_cast<const Submission&>(*member);
      own.caller.streams.finish();
      requests.push_back(&own.arguments);
    }
    const at::ThreadLocalStateGuard settings(first.caller.settings);
    const at::NoGradGuard no_gradients;
    arguments = join_requests(requests, first.form->mask);
    caller.streams = Caller::current(*loaded_, arguments).streams;
  }
  scheduler_.submit(std::make_shared<Request>(
      loaded_, post_, std::move(arguments), std::move(caller),
      [self = shared_from_this(), batch](c10::IValue result, const std::exception_ptr& error) {
        self->finish(batch, std::move(result), error);
      },
      [batch] { return batch->wanted == 0; }));
}

void Admission::finish(const std::shared_ptr<Batch>& batch, c10::IValue result, std::exception_ptr error) {
  const auto member = [&](std::size_t at) -> Submission& { return dynamic_cast<Submission&>(*batch->members[at]); };
  std::vector<c10::IValue> results;
  if (batch->members.size() == 1) {
    results.push_back(std::move(result));
  } else if (!error) {
    try {
      const at::NoGradGuard no_gradients;
      std::int64_t rows = 0;
      for (const std::shared_ptr<Ticket>& each : batch->members) {
        rows += each->rows;
      }
      for (std::int64_t first = 0; first < rows; first += member(results.size() - 1).rows) {
        const Submission& own = member(results.size());
        own.caller.streams.hold(results.emplace_back(copy_rows(result, first, own.rows, rows)));
      }
      Streams::current(loaded_->with_streams).finish();
    } catch (...) {
      error = std::current_exception();
    }
    result = c10::IValue();
  }
  for (const std::size_t at : batcher_.finish(batch, error)) {
    member(at).answer(std::move(results[at]), nullptr);
  }
}

}  // namespace cleave
