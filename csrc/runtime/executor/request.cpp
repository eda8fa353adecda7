#include "runtime/executor/request.h"

#include <ATen/core/grad_mode.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "frontend/machine.h"
#include "ir/values.h"

namespace cleave {

Reply reply_to(std::shared_ptr<std::promise<c10::IValue>> promise) {
  return [promise = std::move(promise)](c10::IValue result, const std::exception_ptr& error) {
    if (error) {
      promise->set_exception(error);
    } else {
      promise->set_value(std::move(result));
    }
  };
}

Request::Request(std::shared_ptr<const LoadedPlan> loaded, Send post)
    : loaded_(std::move(loaded)),
      post_(std::move(post)),
      values_(loaded_->readers.size()),
      readers_(loaded_->readers),
      outcomes_(loaded_->execution.segments.size()) {}

Caller Caller::current(const LoadedPlan& loaded, const jit::Stack& arguments) {
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (std::ranges::count(loaded.with_streams, tensor.device()) == 0 && behaves_as_cuda(tensor.device())) {
        Streams::current({tensor.device()}).finish();
      }
    });
  }
  return {{}, at::GradMode::is_enabled(), Streams::current(loaded.with_streams)};
}

Request::Request(std::shared_ptr<const LoadedPlan> loaded, Send post, jit::Stack arguments, Caller caller, Reply reply,
                 std::function<bool()> is_abandoned)
    : Request(std::move(loaded), std::move(post)) {
  arguments_ = std::move(arguments);
  settings_ = std::move(caller.settings);
  grad_mode_ = caller.grad_mode;
  callers_ = std::move(caller.streams);
  reply_ = std::move(reply);
  is_abandoned_ = std::move(is_abandoned);
}

Failure Request::gather(std::size_t segment, const Streams& streams, jit::Stack& stack) {
  const ExecutionPlan& execution = loaded_->execution;
  const std::scoped_lock lock(mutex_);
  Failure first;
  if (is_abandoned_ && is_abandoned_()) {
    first = {segment, std::make_exception_ptr(Cancelled("the request was given up"))};
  }
  for (const std::size_t earlier : execution.segments[segment].after) {
    if (outcomes_[earlier].failure.segment < first.segment) {
      first = outcomes_[earlier].failure;
    }
    streams.wait_for(outcomes_[earlier].events);
  }
  for (std::size_t i = 0; i < stack.size(); ++i) {
    if (const std::size_t slot = execution.segments[segment].inputs[i]; !execution.slots[slot].fixed) {
      stack[i] = --readers_[slot] == 0 ? std::move(values_[slot]) : c10::IValue(values_[slot]);
      streams.hold(stack[i]);
    }
  }
  return first;
}

void Request::execute(std::size_t segment, const Streams& streams, const std::function<void()>& code) {
  std::optional<at::ThreadLocalStateGuard> settings;
  if (settings_) {
    settings.emplace(*settings_);
  }
  const bool takes_gradients = loaded_->execution.takes_gradients;
  const at::AutoGradMode grad_mode(takes_gradients && grad_mode_);
  const c10::MultiStreamGuard current(streams.all());
  code();
  if (takes_gradients) {
    grad_mode_ = at::GradMode::is_enabled();
  }
  if (loaded_->execution.segments[segment].in_turn) {
    streams.finish();  // The next request cannot wait on this one's events, so wait here.
  }
}

std::map<std::int64_t, Message> Request::messages_of(std::size_t segment, const jit::Stack& outputs) const {
  const at::NoGradGuard no_grad;
  std::map<std::int64_t, Message> messages;
  for (const auto& [rank, delivery] : loaded_->deliveries[segment]) {
    jit::Stack values;
    for (std::size_t i = 0; i < delivery.outputs.size(); ++i) {
      c10::IValue& value = values.emplace_back(outputs[delivery.outputs[i]]);
      if (delivery.hollow[i] && value.isTensor() && is_plain(value.toTensor())) {
        const at::Tensor tensor = value.toTensor();
        value = hollow(tensor.sizes(), tensor.scalar_type(), tensor.device());
      }
    }
    messages[rank] = pack(std::move(values));
    if (loaded_->execution.segments[segment].outputs_change) {  // The write may come before the send, so copy.
      for (at::Tensor& tensor : messages[rank].tensors) {
        if (tensor.defined() && !is_hollow(tensor)) {
          tensor = tensor.clone();
        }
      }
    }
  }
  return messages;
}

void Request::run(std::int64_t request, std::size_t segment, std::size_t replica) {
  if (segment == 0) {
    conclude(request, segment, callers_, std::move(arguments_), {}, nullptr);
    return;
  }
  const LoadedPlan::Replica& own = loaded_->replicas[segment][replica];
  jit::Stack stack = own.fixed;
  Failure inherited;
  std::exception_ptr error;
  try {
    inherited = gather(segment, own.streams, stack);
    if (!inherited.error) {
      execute(segment, own.streams, [&] { own.executor->run(stack); });
    }
  } catch (...) {
    error = std::current_exception();
  }
  conclude(request, segment, own.streams, std::move(stack), inherited, error);
}

void Request::run_together(std::span<const std::pair<std::int64_t, Job*>> jobs, std::size_t segment) {
  const LoadedPlan::Replica& own = loaded_->replicas[segment].front();
  std::vector<jit::Stack> stacks(jobs.size(), own.fixed);
  std::vector<Failure> inherited(jobs.size());
  std::vector<Lockstep::Member> members;
  for (std::size_t at = 0; at < jobs.size(); ++at) {
    auto* const each = dynamic_cast<Request*>(jobs[at].second);
    Lockstep::Member& member = members.emplace_back(Lockstep::Member{
        &stacks[at], [&, each](const std::function<void()>& code) { each->execute(segment, own.streams, code); }});
    try {
      inherited[at] = each->gather(segment, own.streams, stacks[at]);
      member.error = inherited[at].error;
    } catch (...) {
      member.error = std::current_exception();
    }
  }
  own.lockstep->run(members);
  for (std::size_t at = 0; at < jobs.size(); ++at) {
    dynamic_cast<Request&>(*jobs[at].second)
        .conclude(jobs[at].first, segment, own.streams, std::move(stacks[at]), inherited[at],
                  inherited[at].error ? nullptr : members[at].error);
  }
}

void Request::conclude(std::int64_t request, std::size_t segment, const Streams& streams, jit::Stack stack,
                       Failure inherited, const std::exception_ptr& error) {
  const bool is_exit = segment + 1 == outcomes_.size();
  Outcome outcome{std::move(inherited)};
  std::map<std::int64_t, Message> messages;
  try {
    if (error) {
      std::rethrow_exception(error);
    }
    if (!outcome.failure.error && (is_exit || !loaded_->deliveries[segment].empty())) {
      const c10::MultiStreamGuard current(streams.all());
      messages = messages_of(segment, stack);
      if (is_exit) {
        callers_.hold(stack.front());
      }
      streams.finish();
    }
    outcome.events = streams.record();
  } catch (...) {
    // This also waits for the kernels that were queued, which must not overlap with the next request's.
    const std::exception_ptr fatal = streams.find_fatal_error();
    outcome.failure = {segment, fatal ? fatal : std::current_exception()};
    const std::scoped_lock lock(mutex_);
    fatal_error_ = fatal_error_ ? fatal_error_ : fatal;
  }
  if (is_exit) {
    answer(outcome.failure.error ? c10::IValue() : std::move(stack.front()), outcome.failure.error);
    return;
  }
  {
    const std::scoped_lock lock(mutex_);
    outcomes_[segment] = outcome;
    for (std::size_t i = 0; !outcome.failure.error && i < stack.size(); ++i) {
      keep(loaded_->execution.segments[segment].outputs[i], stack[i]);
    }
  }
  for (const auto& [rank, delivery] : loaded_->deliveries[segment]) {
    Message message = outcome.failure.error ? pack(outcome.failure) : std::move(messages[rank]);
    message.request = request;
    message.segment = segment;
    post_(rank, std::move(message));
  }
}

void Request::keep(std::size_t slot, c10::IValue& value) {
  if (readers_[slot] > 0) {
    values_[slot] = std::move(value);
  }
}

void Request::accept(Message message) {
  Failure failure;
  jit::Stack values;
  try {
    // If the sender had a tensor on a device that this rank has too, move it there, which is where the code expects it.
    for (std::size_t i = 0; i < message.tensors.size(); ++i) {
      if (at::Tensor& tensor = message.tensors[i];
          tensor.defined() && !is_hollow(tensor) && std::ranges::count(loaded_->devices, message.origins[i]) > 0) {
        const at::Tensor arrived = std::exchange(tensor, tensor.to(message.origins[i]));
        if (!arrived.is_same(tensor) && behaves_as_cuda(arrived.device()) && behaves_as_cuda(tensor.device())) {
          Streams::current({tensor.device()}).finish();  // A copy between two GPUs returns before it has ended.
        }
      }
    }
    failure = message.failed_segment == SIZE_MAX ? Failure() : unpack_failure(message);
    values = failure.error ? jit::Stack() : unpack_values(message, loaded_->split._ivalue()->compilation_unit());
  } catch (...) {
    failure = {message.segment, std::current_exception()};
  }
  const std::vector<std::size_t>& places = loaded_->deliveries[message.segment].at(loaded_->rank).outputs;
  const std::scoped_lock lock(mutex_);
  outcomes_[message.segment].failure = failure;
  for (std::size_t i = 0; i < values.size(); ++i) {
    keep(loaded_->execution.segments[message.segment].outputs[places[i]], values[i]);
  }
}

void Request::cancel(const std::exception_ptr& error) {
  answer({}, error);
}

std::exception_ptr Request::fatal_error() {
  const std::scoped_lock lock(mutex_);
  return fatal_error_;
}

void Request::answer(c10::IValue result, const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  const Reply reply = std::exchange(reply_, nullptr);
  lock.unlock();
  if (reply) {
    reply(std::move(result), error);
  }
}

}  // namespace cleave
