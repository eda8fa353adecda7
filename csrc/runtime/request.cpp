#include "runtime/request.h"

#include <ATen/core/grad_mode.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "analysis/values.h"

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

Request::Request(std::shared_ptr<const Stations> stations, Post post)
    : stations_(std::move(stations)),
      post_(std::move(post)),
      values_(stations_->readers.size()),
      readers_(stations_->readers),
      outcomes_(stations_->course.steps.size()) {}

Request::Request(std::shared_ptr<const Stations> stations, Post post, jit::Stack arguments, Reply reply)
    : Request(std::move(stations), std::move(post)) {
  arguments_ = std::move(arguments);
  reply_ = std::move(reply);
  settings_.emplace();
  grad_mode_ = at::GradMode::is_enabled();
  std::vector<c10::Device> devices = stations_->with_streams;
  for (const c10::IValue& argument : arguments_) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (tensor.is_cuda() && std::ranges::count(devices, tensor.device()) == 0) {
        Streams::current({tensor.device()}).finish();  // No step has a stream there that could wait.
      }
    });
  }
  callers_ = Streams::current(devices);
}

Failure Request::gather(std::size_t step, const Streams& streams, jit::Stack& stack) {
  const Course& course = stations_->course;
  const std::scoped_lock lock(mutex_);
  Failure first;
  for (const std::size_t earlier : course.steps[step].after) {
    first = outcomes_[earlier].failure.step < first.step ? outcomes_[earlier].failure : first;
    streams.wait_for(outcomes_[earlier].marks);
  }
  for (std::size_t i = 0; i < stack.size(); ++i) {
    if (const std::size_t slot = course.steps[step].inputs[i]; !course.slots[slot].fixed) {
      stack[i] = --readers_[slot] == 0 ? std::move(values_[slot]) : c10::IValue(values_[slot]);
      streams.hold(stack[i]);
    }
  }
  return first;
}

void Request::execute(std::size_t step, const Stations::Replica& replica, jit::Stack& stack) {
  std::optional<at::ThreadLocalStateGuard> settings;
  if (settings_) {
    settings.emplace(*settings_);
  }
  const bool takes_gradients = stations_->course.takes_gradients;
  const at::AutoGradMode grad_mode(takes_gradients && grad_mode_);
  const c10::MultiStreamGuard streams(replica.streams.all());
  try {
    replica.executor->run(stack);
  } catch (...) {
    replica.streams.finish();  // What it has queued must not overlap with the next request's.
    throw;
  }
  if (takes_gradients) {
    grad_mode_ = at::GradMode::is_enabled();
  }
  if (stations_->course.steps[step].in_turn) {
    replica.streams.finish();  // The next request has no mark to wait for.
  }
}

std::map<std::int64_t, Parcel> Request::parcels_of(std::size_t step, const jit::Stack& outputs) const {
  const at::NoGradGuard no_grad;
  std::map<std::int64_t, Parcel> parcels;
  for (const auto& [rank, delivery] : stations_->deliveries[step]) {
    jit::Stack values;
    for (std::size_t i = 0; i < delivery.outputs.size(); ++i) {
      c10::IValue& value = values.emplace_back(outputs[delivery.outputs[i]]);
      if (delivery.hollow[i] && value.isTensor() && is_plain(value.toTensor())) {
        const at::Tensor tensor = value.toTensor();
        value = hollow(tensor.sizes(), tensor.scalar_type(), tensor.device());
      }
    }
    parcels[rank] = pack(std::move(values));
    if (stations_->course.steps[step].outputs_change) {  // The parcel may not have left by then.
      for (at::Tensor& tensor : parcels[rank].tensors) {
        tensor = tensor.defined() && !is_hollow(tensor) ? tensor.clone() : tensor;
      }
    }
  }
  return parcels;
}

void Request::run(std::int64_t request, std::size_t step, std::size_t replica) {
  const bool is_exit = step + 1 == outcomes_.size();
  const Stations::Replica* const own = step == 0 ? nullptr : &stations_->replicas[step][replica];
  const Streams& streams = own == nullptr ? callers_ : own->streams;
  jit::Stack stack = own == nullptr ? std::move(arguments_) : jit::Stack(own->fixed);
  Outcome outcome;
  std::map<std::int64_t, Parcel> parcels;
  try {
    outcome.failure = own == nullptr ? Failure() : gather(step, streams, stack);
    if (own != nullptr && !outcome.failure.error) {
      execute(step, *own, stack);
    }
    if (!outcome.failure.error && (is_exit || !stations_->deliveries[step].empty())) {
      const c10::MultiStreamGuard current(streams.all());
      parcels = parcels_of(step, stack);
      callers_.hold(is_exit ? stack.front() : c10::IValue());
      streams.finish();
    }
    outcome.marks = streams.mark();
  } catch (...) {
    outcome.failure = {step, std::current_exception()};
  }
  if (is_exit) {
    answer(outcome.failure.error ? c10::IValue() : std::move(stack.front()), outcome.failure.error);
    return;
  }
  {
    const std::scoped_lock lock(mutex_);
    outcomes_[step] = outcome;
    for (std::size_t i = 0; !outcome.failure.error && i < stack.size(); ++i) {
      keep(stations_->course.steps[step].outputs[i], stack[i]);
    }
  }
  for (const auto& [rank, delivery] : stations_->deliveries[step]) {
    Parcel parcel = outcome.failure.error ? pack(outcome.failure) : std::move(parcels[rank]);
    parcel.request = request;
    parcel.step = step;
    post_(rank, std::move(parcel));
  }
}

void Request::keep(std::size_t slot, c10::IValue& value) {
  if (readers_[slot] > 0) {
    values_[slot] = std::move(value);
  }
}

void Request::accept(Parcel parcel) {
  Failure failure;
  jit::Stack values;
  try {
    // A tensor may only have passed through the other rank, and the code takes it to be where it was.
    for (std::size_t i = 0; i < parcel.tensors.size(); ++i) {
      if (at::Tensor& tensor = parcel.tensors[i];
          tensor.defined() && !is_hollow(tensor) && std::ranges::count(stations_->devices, parcel.origins[i]) > 0) {
        const at::Tensor arrived = std::exchange(tensor, tensor.to(parcel.origins[i]));
        if (arrived.is_cuda() && tensor.is_cuda() && !arrived.is_same(tensor)) {
          Streams::current({tensor.device()}).finish();  // A copy between two GPUs returns before it has ended.
        }
      }
    }
    failure = parcel.failed_step == SIZE_MAX ? Failure() : unpack_failure(parcel);
    values = failure.error ? jit::Stack() : unpack_values(parcel, stations_->split._ivalue()->compilation_unit());
  } catch (...) {
    failure = {parcel.step, std::current_exception()};
  }
  const std::vector<std::size_t>& places = stations_->deliveries[parcel.step].at(stations_->rank).outputs;
  const std::scoped_lock lock(mutex_);
  outcomes_[parcel.step].failure = failure;
  for (std::size_t i = 0; i < values.size(); ++i) {
    keep(stations_->course.steps[parcel.step].outputs[places[i]], values[i]);
  }
}

void Request::cancel(const std::exception_ptr& error) {
  answer({}, error);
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
