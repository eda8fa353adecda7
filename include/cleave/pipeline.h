#pragma once

#include <cleave/error.h>
#include <cleave/inputs.h>
#include <torch/csrc/jit/api/module.h>

#include <filesystem>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace cleave {

struct PipelineOptions {
  std::string method = "forward";
  /// The most requests, or micro-batches, under way at once. Absent: two to four a device, if the plan has room.
  std::optional<std::int64_t> in_flight{};
  /// Cuts each request into this many along the first dimension. Only for a model that treats rows apart.
  std::int64_t micro_batches = 1;
  /// Seconds after which a silent rank, or a stage that does not end, counts as stalled.
  double timeout = 120;
  /// The names of process groups, such as NCCL's, for the tensors on their devices. All else goes between ranks by
  /// gloo. Entry `from * ranks + to` is a group of those two ranks alone, or empty. Up to torch 2.15, two groups over
  /// all ranks will do instead, one for each direction.
  std::vector<std::string> process_groups{};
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

/// Runs a split module with a worker for each device, so that its stages work on several requests at once. Each gets
/// what calling the module without gradients, in the order of submission, would give. Threads may share one.
///
/// For a plan with several ranks, each process makes one. Rank 0 submits, and the others just close theirs.
class CLEAVE_API Pipeline {
 public:
  /// It shares the module's weights, and reads its other attributes once.
  explicit Pipeline(const torch::jit::Module& split, const PipelineOptions& options = {});
  /// Loads the file, or for "split.pt" under a launcher this rank's "split.rankN.pt".
  explicit Pipeline(const std::filesystem::path& path, const PipelineOptions& options = {});
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  Pipeline(Pipeline&&) = delete;
  Pipeline& operator=(Pipeline&&) = delete;
  /// Closes it, or cancels it while an exception unwinds the stack. It throws nothing.
  ~Pipeline();

  /// Blocks while `in_flight` requests are under way. The inputs must not change until the future is ready, which
  /// holds the result or the model's own exception.
  std::future<c10::IValue> submit(const Inputs& inputs);

  /// Waits for the requests under way, or on another rank for rank 0 to close. Throws if a rank or a device has
  /// failed, or if no stage ends within the timeout.
  void close();

  /// Closes it at once. The requests under way get an error. A stage that has not ended a second later is left running.
  void cancel();

  /// For the stages of this rank.
  [[nodiscard]] std::vector<StageCounters> counters() const;
  /// For Perfetto: the predicted schedule, and when this rank's stages ran for the latest requests.
  [[nodiscard]] std::string trace() const;
  [[nodiscard]] std::int64_t rank() const;
  [[nodiscard]] std::int64_t in_flight() const;
  [[nodiscard]] const torch::jit::Module& module() const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace cleave
