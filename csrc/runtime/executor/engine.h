#pragma once

#include <cleave/pipeline.h>

#include <unistd.h>

#include "plan/stage_run.h"
#include "runtime/executor/batches.h"
#include "runtime/executor/oversize.h"
#include "runtime/executor/request.h"
#include "support/immovable.h"

namespace cleave {

class Peers;

/// The implementation of `Pipeline`. It delivers results through `Reply` callbacks instead of futures. Thread-safe.
class Engine : Immovable {
 public:
  /// `devices[i]` is the torch device for `plan.devices[i]`.
  Engine(const jit::Module& split, Plan plan, const std::vector<c10::Device>& devices, PipelineOptions options);
  ~Engine();

  /// Starts a request, once there is room for one more in flight. If this throws, `reply` is never called.
  void submit(const Inputs& inputs, Reply reply);
  void close();
  void cancel();

  [[nodiscard]] std::vector<StageCounters> counters() const;
  [[nodiscard]] std::vector<StageRun> latest_runs() const;
  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] std::int64_t rank() const { return loaded_->rank; }
  [[nodiscard]] std::int64_t in_flight() const { return in_flight_; }

 private:
  void start_workers();
  void start_peers();
  [[nodiscard]] std::string name_of_segment(std::size_t segment) const;
  void submit_in_batches(const Inputs& arguments, Reply reply);
  /// Cancels open requests and waits up to `patience` for running segments. Returns the ranks' fault, or "" if none.
  std::string shut_down(const std::string& why, Duration patience);
  /// A forked child inherits none of the engine's threads, and a mutex that one of them held stays locked forever.
  [[nodiscard]] bool is_forked() const { return ::getpid() != process_; }
  void refuse_if_forked() const;

  Plan plan_;
  PipelineOptions options_;
  OversizeNotes oversize_notes_;
  std::shared_ptr<const LoadedPlan> loaded_;
  std::int64_t in_flight_ = 1;
  std::shared_ptr<Peers> peers_;  ///< Null in a single process.
  Send post_;
  std::unique_ptr<Scheduler> scheduler_;
  std::mutex closing_;
  BatchFinder batch_finder_;
  pid_t process_ = ::getpid();
};

}  // namespace cleave
