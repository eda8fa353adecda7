#include "api/pipeline.h"

#include <cleave/cleave.h>
#include <fmt/ranges.h>

#include "api/storage.h"
#include "export/importer.h"
#include "frontend/machine.h"
#include "runtime/transport/rendezvous.h"
#include "support/guard.h"
#include "transform/pipeline/rank_shard.h"
#include "views/views.h"

namespace cleave {
namespace {

std::optional<std::future<c10::IValue>> submit_within(Engine& engine, Inputs inputs, const RequestOptions& options,
                                                      Duration patience) {
  const auto promise = std::make_shared<std::promise<c10::IValue>>();
  std::future<c10::IValue> future = promise->get_future();
  Reply reply = reply_to(promise);
  if (options.on_done) {
    reply = [fulfil = std::move(reply), on_done = options.on_done](c10::IValue result, std::exception_ptr error) {
      try {
        on_done(result, error);
      } catch (...) {
        error = std::current_exception();
      }
      fulfil(std::move(result), error);
    };
  }
  const bool is_taken = guarded("submit the request",
                                [&] { return engine.submit(std::move(inputs), std::move(reply), options, patience); });
  return is_taken ? std::optional(std::move(future)) : std::nullopt;
}

}  // namespace

std::filesystem::path own_file(const std::filesystem::path& path) {
  std::error_code ignored;
  if (const std::filesystem::path own = file_of_rank(path, rank_from_environment().value_or(0));
      std::filesystem::exists(own, ignored) && (rank_from_environment() || !std::filesystem::exists(path, ignored))) {
    return own;
  }
  return path;
}

std::unique_ptr<Engine> start_engine(const jit::Module& split, const PipelineOptions& options) {
  return guarded("start the pipeline", [&] {
    std::optional<Plan> plan = plan_of(split);
    if (!plan) {
      fail("the module is not split, or was frozen afterwards\n  give a pipeline what split or apply returns");
    }
    if (exported::source_of(split) != nullptr) {
      fail(
          "the module was loaded from a placed .pt2 file, which has no stages\n  give the pipeline the file's path, or "
          "write a TorchScript split");
    }
    if (std::ranges::count(plan->methods, options.method) == 0) {
      fail("the plan does not split {}\n  it splits: {}", options.method, fmt::join(plan->methods, ", "));
    }
    if (!split.type()->getForwardHooks().empty() || !split.type()->getForwardPreHooks().empty()) {
      fail("the module has hooks, which a pipeline would not call\n  wrap it in another module, and split that");
    }
    const std::vector<c10::Device> devices = torch_devices_of(*plan);
    return std::make_unique<Engine>(split, *std::move(plan), devices, options);
  });
}

jit::Module load_for_pipeline(const std::filesystem::path& path) {
  return load_with_stages(own_file(path));
}

struct Pipeline::State {
  jit::Module module;
  std::unique_ptr<Engine> engine;
};

Pipeline::Pipeline(const jit::Module& split, const PipelineOptions& options)
    : state_(std::make_unique<State>(split, start_engine(split, options))) {}

Pipeline::Pipeline(const std::filesystem::path& path, const PipelineOptions& options)
    : Pipeline(load_for_pipeline(path), options) {}

Pipeline::~Pipeline() {
  try {
    if (std::uncaught_exceptions() > 0) {
      cancel();
    } else {
      close();
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): each request has its own error.
  }
}

std::future<c10::IValue> Pipeline::submit(Inputs inputs, const RequestOptions& options) {
  return submit_within(*state_->engine, std::move(inputs), options, Duration::max())
      .value_or(std::future<c10::IValue>());
}

std::optional<std::future<c10::IValue>> Pipeline::try_submit(Inputs inputs, const RequestOptions& options) {
  return submit_within(*state_->engine, std::move(inputs), options, Duration());
}

void Pipeline::close() {
  state_->engine->close();
}

void Pipeline::cancel() {
  state_->engine->cancel();
}

std::vector<StageCounters> Pipeline::counters() const {
  return state_->engine->counters();
}

QueueCounters Pipeline::queue_counters() const {
  return state_->engine->queue_counters();
}

std::vector<DeviceCounters> Pipeline::device_counters() const {
  const Plan& plan = state_->engine->plan();
  const std::vector<StageCounters> stages = counters();
  std::vector<DeviceCounters> devices;
  for (const Plan::Device& device : plan.devices) {
    const bool has_stages = std::ranges::count(stages, device.name, &StageCounters::device) > 0;
    if (const c10::Device own = to_torch_device(device.device);
        (has_stages || device.rank == rank()) && is_present(own)) {
      DeviceCounters& sum = devices.emplace_back(DeviceCounters{device.name, device.peak_bytes, used_on(own)});
      for (const StageCounters& stage : stages) {
        sum.busy_seconds += stage.device == device.name ? stage.busy_seconds : 0;
      }
    }
  }
  return devices;
}

std::int64_t Pipeline::max_batch() const {
  return state_->engine->max_batch();
}

std::string Pipeline::trace() const {
  return trace_of(state_->engine->plan(), state_->engine->latest_runs());
}

std::int64_t Pipeline::rank() const {
  return state_->engine->rank();
}

std::int64_t Pipeline::in_flight() const {
  return state_->engine->in_flight();
}

const jit::Module& Pipeline::module() const {
  return state_->module;
}

}  // namespace cleave
