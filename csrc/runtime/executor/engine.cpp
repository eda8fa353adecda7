#include "runtime/executor/engine.h"

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <set>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "frontend/binding.h"
#include "graph/devices.h"
#include "runtime/executor/cores.h"
#include "runtime/transport/peers.h"
#include "runtime/transport/rendezvous.h"
#include "support/fail.h"
#include "support/text.h"

namespace cleave {
namespace {

void check_options(const PipelineOptions& options, std::int64_t ranks) {
  constexpr double kLongestTimeout = 1e7;
  if (options.in_flight.value_or(1) < 1 || options.micro_batches < 1) {
    fail("in_flight is {} and micro_batches is {}\n  give numbers from 1", options.in_flight.value_or(1),
         options.micro_batches);
  }
  if (options.in_flight.value_or(1) > kMostInFlight) {
    fail("in_flight is {}\n  give a number of requests from 1 to {}", options.in_flight.value_or(1), kMostInFlight);
  }
  if (options.max_batch < 0 || !(options.max_delay >= 0 && options.max_delay <= kLongestTimeout)) {
    fail(
        "max_batch is {} and max_delay is {}\n  give a number of rows, or 0 for all that the plan holds, and seconds "
        "from 0",
        options.max_batch, options.max_delay);
  }
  if (options.max_batch > 1 && options.micro_batches > 1) {
    fail("max_batch joins requests, and micro_batches cuts them\n  leave one of the two at 1");
  }
  if (!(options.timeout > 0 && options.timeout <= kLongestTimeout)) {
    fail("the timeout is {}\n  give seconds, above 0 and up to {}", options.timeout, kLongestTimeout);
  }
  if (const std::int64_t names = std::ssize(options.process_groups);
      names != 0 && names != 2 && names != ranks * ranks) {
    fail("process_groups has {}\n  give none, two, or one for each sender and each receiver among the {} ranks",
         count_of(options.process_groups.size(), "name"), ranks);
  }
}

/// How many requests in flight the devices have room for.
std::int64_t room_in_requests(const Plan& plan) {
  std::int64_t count = kMostInFlight;
  for (const Plan::Device& device : plan.devices) {
    if (device.memory && device.waiting_bytes > 0) {
      const Bytes spare = std::max<Bytes>(*device.memory - device.reserve - device.peak_bytes, 0);
      count = std::min(count, plan.in_flight + (spare / device.waiting_bytes));
    }
  }
  return count;
}

/// The default limit on requests in flight: enough to keep all devices busy, as far as their spare memory allows.
std::int64_t in_flight_for(const Plan& plan, const ExecutionPlan& execution) {
  const std::set<std::size_t> used = execution.used_devices();
  const std::int64_t count = std::min(requests_to_fill(plan, std::ssize(used)), room_in_requests(plan));
  if (count < std::ssize(used)) {
    TORCH_WARN("the plan has room for ", count_of(count, "request"), " in flight, so not all of its ", used.size(),
               " devices can work at once\n  plan with in_flight set to ", used.size(), " or more");
  }
  return std::max<std::int64_t>(count, 1);
}

/// The device backend from rank `from` to `to`. A process group orders both directions together, so each has its own.
DeviceBackend device_backend_for(const Plan& plan, const std::vector<c10::Device>& devices,
                                 const std::vector<std::string>& groups, int from, int to) {
  if (groups.empty()) {
    return {};
  }
  const std::string& name = groups.size() == 2 ? groups[from < to ? 0 : 1] : groups[(from * ranks_of(plan)) + to];
  if (name.empty()) {
    return {};
  }
  const c10::intrusive_ptr<c10d::ProcessGroup> group = c10d::resolve_process_group(name);
  const std::vector<c10::Device> served = group->getDeviceTypes();
  for (std::size_t i = 0; i < devices.size(); ++i) {
    const c10::DeviceType type = devices[i].type();
    // gloo offers itself for CUDA, but its send and receive take host memory only.
    if (plan.devices[i].rank != to || std::ranges::count(served, type, &c10::Device::type) == 0 ||
        (type != c10::kCPU && group->getBackend(type)->getBackendName() == "gloo")) {
      continue;
    }
    for (std::size_t own = 0; own < devices.size(); ++own) {
      if (plan.devices[own].rank == from && devices[own].type() == type) {
        return {group->getBackend(type), devices[own], devices[i]};
      }
    }
  }
  return {};
}

}  // namespace

Engine::Engine(const jit::Module& split, Plan plan, const std::vector<c10::Device>& devices, PipelineOptions options)
    : plan_(std::move(plan)), options_(std::move(options)), oversize_notes_(plan_, options_.method) {
  check_options(options_, ranks_of(plan_));
  const c10::IValue shard = split.attr(kRankAttribute, c10::IValue());
  std::optional<std::int64_t> rank;
  if (ranks_of(plan_) > 1 && (shard.isInt() || rank_from_environment())) {
    const auto gloo =
        meet_ranks({plan_.to_json(), shard.toOptional<std::int64_t>(), ranks_of(plan_)}, Duration(options_.timeout));
    rank = gloo->getRank();
    const auto device_backend = [&](int from, int to) {
      return device_backend_for(plan_, devices, options_.process_groups, from, to);
    };
    peers_ = std::make_shared<Peers>(gloo, device_backend, Duration(options_.timeout));
    post_ = [peers = peers_](std::int64_t to, Message message) { peers->send(to, std::move(message)); };
  }
  loaded_ = std::make_shared<LoadedPlan>(load_plan(split, plan_, options_.method, devices, rank));
  Batching batching = Batching::of(split, plan_, options_, cleave::has_state(*loaded_));
  in_flight_ = options_.in_flight ? *options_.in_flight : in_flight_for(plan_, loaded_->execution);
  if (!options_.in_flight && batching.max_batch > 1) {  // A further batch would only wait, while it could still grow.
    in_flight_ = std::min(in_flight_, std::ssize(plan_.stages) + 1);
  }
  start_workers();
  admission_ = std::make_shared<Admission>(loaded_, post_, *scheduler_, options_, std::move(batching), in_flight_);
  if (peers_) {
    start_peers();
  } else {
    scheduler_->stop_if_stalled(Duration(options_.timeout), [this](std::size_t segment) {
      return std::make_exception_ptr(Error(
          fmt::format("{} has not ended after {}, so the pipeline has stopped\n  make a new one, with a longer timeout",
                      name_of_segment(segment), format_seconds(options_.timeout))));
    });
  }
}

Engine::~Engine() {   // NOLINT(bugprone-exception-escape): only if memory runs out.
  if (is_forked()) {  // Leak the scheduler and peers: their destructors would wait for the parent's threads.
    // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): as above.
    static_cast<void>(new std::tuple(std::move(scheduler_), std::move(peers_), std::move(admission_)));
    return;
  }
  cancel();
  admission_->batcher().join();
}

void Engine::refuse_if_forked() const {
  if (is_forked()) {
    fail("the pipeline was made before this process was forked, and its workers stayed behind\n  make a new one here");
  }
}

std::string Engine::name_of_segment(std::size_t segment) const {
  const std::string& stage = loaded_->execution.segments[segment].stage;
  return stage.empty() ? options_.method : stage;
}

void Engine::start_workers() {
  std::vector<SegmentRule> rules;
  for (std::size_t number = 0; number < loaded_->replicas.size(); ++number) {
    const ExecutionPlan::Segment& segment = loaded_->execution.segments[number];
    SegmentRule& rule = rules.emplace_back(SegmentRule{.after = segment.after, .in_turn = segment.in_turn});
    for (std::size_t replica = 0; replica < loaded_->replicas[number].size(); ++replica) {
      rule.workers.push_back(worker_of(plan_, segment, replica));
    }
    for (const auto& [stage, device] : segment.inner_stages) {
      rule.helpers.push_back(device);
    }
    if (!loaded_->replicas[number].empty() && loaded_->replicas[number].front().lockstep) {
      rule.together = std::min(room_in_requests(plan_), in_flight_);
    }
  }
  const bool has_cores =
      std::ranges::any_of(plan_.devices, [](const Plan::Device& each) { return !each.cores.empty(); });
  const int threads = at::get_num_threads();
  const auto restore = c10::make_scope_exit([&] {
    if (has_cores) {
      at::set_num_threads(threads);
    }
  });
  // The batcher keeps to `in_flight_`. It starts the next batch from the reply to the last, which is still open here.
  scheduler_ = std::make_unique<Scheduler>(std::move(rules), 2 * in_flight_, [&](std::size_t worker) {
    if (worker < plan_.devices.size() && !plan_.devices[worker].cores.empty()) {
      take_cores(plan_.devices[worker]);
    }
  });
}

void Engine::start_peers() {
  const auto segment = [this](const Message& message) {
    scheduler_->arrive(message.request, message.segment, std::make_shared<Request>(loaded_, post_),
                       [&](Job& job) { dynamic_cast<Request&>(job).accept(message); });
  };
  const auto fault = [this](const std::string& text) { scheduler_->stop(std::make_exception_ptr(Error(text))); };
  const auto stall = [this] {
    try {
      if (const std::exception_ptr error = scheduler_->take_fault()) {
        std::rethrow_exception(error);
      }
    } catch (const Error& error) {
      peers_->report(fmt::format("on rank {}, {}", rank(), error.what()));
    }
    const std::optional<std::size_t> stalled = scheduler_->stalled(Duration(options_.timeout));
    return stalled ? "it has been in " + name_of_segment(*stalled) : "";
  };
  peers_->start({segment, fault, stall});
}

bool Engine::submit(Inputs inputs, Reply reply, const RequestOptions& options, Duration patience) {
  refuse_if_forked();
  if (rank() != 0) {
    fail("rank {} takes no requests\n  submit on rank 0; on the others, just close the pipeline, which waits for that",
         rank());
  }
  if (peers_ && (at::autocast::is_autocast_enabled(at::kCPU) || at::autocast::is_autocast_enabled(at::kCUDA))) {
    fail("autocast is on, and would not reach the other ranks\n  trace the model under it, which writes the casts out");
  }
  Inputs arguments = bind_example(loaded_->split, options_.method, inputs);
  arguments.erase(arguments.begin());
  inputs.clear();
  scheduler_->check_open();
  reply = oversize_notes_.add_to(std::move(reply), arguments, options_.micro_batches);
  return admission_->submit(std::move(arguments), std::move(reply), options, patience);
}

void Engine::close() {
  if (is_forked()) {
    return;
  }
  bool drained = true;
  if (rank() == 0) {
    // In a single process the watchdog ends the wait, with an error that names the stalled stage.
    const Duration patience = peers_ ? Duration(options_.timeout) : Duration::max();
    const auto segments = static_cast<double>(peers_ ? loaded_->execution.segments.size() : 1);
    drained = admission_->batcher().drain(segments * patience) && scheduler_->drain(patience);
  } else {
    peers_->wait_for_the_end();
  }
  const std::string stuck = fmt::format(
      "no stage ended for {} while the pipeline was closing, so its requests were cancelled\n  give a longer timeout",
      format_seconds(options_.timeout));
  const std::string fault =
      shut_down(drained ? "the pipeline is closed\n  make a new one" : stuck, Duration(drained ? options_.timeout : 0));
  if (const std::exception_ptr error = scheduler_->take_fault()) {
    std::rethrow_exception(error);
  }
  if (!fault.empty() || !drained) {
    throw Error(fault.empty() ? stuck : fault);
  }
}

void Engine::cancel() {
  // A running stage cannot be interrupted. Most finish within this time; the thread of a slower one is detached.
  constexpr Duration kGrace{1};
  if (is_forked()) {
    return;
  }
  if (rank() != 0) {
    peers_->report(
        fmt::format("rank {} has left the pipeline\n  see its own output, and start all ranks again", rank()));
  }
  shut_down("the pipeline was cancelled\n  make a new one", kGrace);
}

std::string Engine::shut_down(const std::string& why, Duration patience) {
  admission_->batcher().stop(std::make_exception_ptr(Error(why)));
  scheduler_->stop(std::make_exception_ptr(Error(why)));
  const std::scoped_lock lock(closing_);
  std::string fault = peers_ ? peers_->close() : "";
  scheduler_->join(scheduler_->stalled(Duration(options_.timeout)) ? Duration() : patience);
  return fault;
}

std::vector<StageCounters> Engine::counters() const {
  refuse_if_forked();
  std::vector<StageCounters> counters;
  const std::vector<std::vector<Counters>> by_segment = scheduler_->counters();
  for (std::size_t number = 0; number < by_segment.size(); ++number) {
    const ExecutionPlan::Segment& segment = loaded_->execution.segments[number];
    const std::size_t copies = std::min(segment.devices.size(), by_segment[number].size());
    if (counters.empty() || counters.back().stage != segment.stage) {
      counters.resize(counters.size() + copies);
    }
    for (std::size_t replica = 0; replica < copies; ++replica) {
      const Counters& own = by_segment[number][replica];
      StageCounters& sum = counters[counters.size() - copies + replica];
      sum = {segment.stage,
             plan_.devices[segment.devices[replica]].name,
             own.requests,
             sum.busy_seconds + own.busy.count(),
             sum.queued + own.queued,
             std::max(sum.most_queued, own.most_queued)};
    }
  }
  return counters;
}

QueueCounters Engine::queue_counters() const {
  refuse_if_forked();
  Batcher::Counters counters = admission_->batcher().counters();
  return {counters.waiting, counters.in_flight, std::move(counters.batches)};
}

std::vector<StageRun> Engine::latest_runs() const {
  refuse_if_forked();
  std::vector<StageRun> runs;
  for (const SegmentRun& run : scheduler_->latest_runs()) {
    if (const ExecutionPlan::Segment& segment = loaded_->execution.segments[run.segment];
        run.replica < segment.devices.size()) {
      runs.push_back({segment.stage, segment.devices[run.replica], run.request, run.start.count(), run.end.count()});
    }
  }
  return runs;
}

}  // namespace cleave
