#pragma once

#include <cleave/error.h>
#include <cleave/inputs.h>
#include <torch/csrc/jit/api/module.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

namespace cleave {

struct PipelineOptions {
  std::string method = "forward";
  /// The most requests, or batches of them, under way at once. Absent: two to four a device, if the plan has room.
  std::optional<std::int64_t> in_flight{};
  /// Cuts each request into this many along the first dimension. Only for a model that treats rows apart.
  std::int64_t micro_batches = 1;
  /// Seconds after which a silent rank, or a stage that does not end, counts as stalled.
  double timeout = 120;
  /// The names of process groups, such as NCCL's, for the tensors on their devices. All else goes between ranks by
  /// gloo. Entry `from * ranks + to` is a group of those two ranks alone, or empty. Up to torch 2.15, two groups over
  /// all ranks will do instead, one for each direction.
  std::vector<std::string> process_groups{};
  /// Joins waiting requests of like shapes along their first dimension, up to this many rows and no more than the plan
  /// holds. 0 stands for all that it holds, if the method is proved to treat rows apart, and otherwise for 1.
  std::int64_t max_batch = 1;
  /// The seconds for which a request waits for others to join it. On an idle pipeline it does not wait.
  double max_delay = 0;
  /// Vouches that the method treats rows apart, where Cleave cannot prove it. If it does not, requests see each other's
  /// data.
  bool rows_are_independent = false;
};

/// A request that is given up gets its error at once, and its remaining stages are skipped. One that has started to
/// change the module's state is not given up. A stage that is running may still read the request's inputs, so those
/// must own their memory, which a tensor from `from_blob` does not.
struct RequestOptions {
  /// If it has no answer by then, it gets `DeadlineExceeded`.
  std::optional<std::chrono::steady_clock::time_point> deadline{};
  /// A stop gives it `Cancelled`.
  std::stop_token stop{};
  /// Gets the result or else the error, just before the future does. It runs on a worker, or on the thread that gives
  /// the request up, so it should be brief. It may submit, which then never blocks, but must not close the pipeline or
  /// wait for a request. What it throws goes to the future.
  std::function<void(const c10::IValue&, const std::exception_ptr&)> on_done{};
};

struct QueueCounters {
  std::int64_t waiting = 0;                        ///< The requests that have not started.
  std::int64_t in_flight = 0;                      ///< The batches that have, and are not done.
  std::map<std::int64_t, std::int64_t> batches{};  ///< How many have started since the pipeline did, by their rows.
};

struct DeviceCounters {
  std::string device;
  std::int64_t planned_bytes = 0;
  /// What its allocator holds now, if that counts. For the host, the resident memory of the whole process.
  std::optional<std::int64_t> used_bytes{};
  double busy_seconds = 0;
};

/// One stage on one device, since the pipeline started.
struct StageCounters {
  std::string stage;
  std::string device;
  std::int64_t requests = 0;
  double busy_seconds = 0;
  std::int64_t queued = 0;  ///< The requests that are ready for it now.
  std::int64_t most_queued = 0;
};

/// Loads a split with its stages, which a placed `.pt2` file otherwise lacks. For "split.pt" under a launcher, it loads
/// this rank's "split.rankN.pt".
CLEAVE_API torch::jit::Module load_for_pipeline(const std::filesystem::path& path);

/// Runs a split module with a worker for each device, so that its stages work on several requests at once. Each gets
/// what calling the module without gradients, in the order of submission, would give. Threads may share one.
///
/// For a plan with several ranks, each process makes one. Rank 0 submits, and the others just close theirs.
class CLEAVE_API Pipeline {
 public:
  /// It shares the module's weights, and reads its other attributes once.
  explicit Pipeline(const torch::jit::Module& split, const PipelineOptions& options = {});
  /// Loads the file as `load_for_pipeline` does.
  explicit Pipeline(const std::filesystem::path& path, const PipelineOptions& options = {});
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  Pipeline(Pipeline&&) = delete;
  Pipeline& operator=(Pipeline&&) = delete;
  /// Closes it, or cancels it while an exception unwinds the stack. It throws nothing.
  ~Pipeline();

  /// Blocks while the pipeline is full. The inputs must not change until the future is ready, which holds the result or
  /// the model's own exception.
  std::future<c10::IValue> submit(Inputs inputs, const RequestOptions& options = {});

  /// The same, but returns nothing in place of blocking.
  std::optional<std::future<c10::IValue>> try_submit(Inputs inputs, const RequestOptions& options = {});

  /// Waits for the requests under way, or on another rank for rank 0 to close. Throws if a rank or a device has
  /// failed, or if no stage ends within the timeout.
  void close();

  /// Closes it at once. The requests under way get an error. A stage that has not ended a second later is left running.
  void cancel();

  /// For the stages of this rank.
  [[nodiscard]] std::vector<StageCounters> counters() const;
  [[nodiscard]] QueueCounters queue_counters() const;
  /// For the devices of this rank.
  [[nodiscard]] std::vector<DeviceCounters> device_counters() const;
  /// For Perfetto: the predicted schedule, and when this rank's stages ran for the latest requests.
  [[nodiscard]] std::string trace() const;
  [[nodiscard]] std::int64_t rank() const;
  [[nodiscard]] std::int64_t in_flight() const;
  /// The most rows that it joins into a batch.
  [[nodiscard]] std::int64_t max_batch() const;
  [[nodiscard]] const torch::jit::Module& module() const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace cleave
