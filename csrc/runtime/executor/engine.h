#pragma once

#include <cleave/pipeline.h>

#include <unistd.h>

#include "plan/stage_run.h"
#include "runtime/executor/admission.h"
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

  /// Takes a request in, and returns false if no room came within `patience`. In that case, and if it throws, `reply`
  /// is never called. It gets the outcome in place of `options.on_done`.
  bool submit(Inputs inputs, Reply reply, const RequestOptions& options, Duration patience);
  void close();
  void cancel();

  [[nodiscard]] std::vector<StageCounters> counters() const;
  [[nodiscard]] QueueCounters queue_counters() const;
  [[nodiscard]] std::vector<StageRun> latest_runs() const;
  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] std::int64_t rank() const { return loaded_->rank; }
  [[nodiscard]] std::int64_t in_flight() const { return in_flight_; }
  [[nodiscard]] std::int64_t max_batch() const { return admission_->max_batch(); }
  [[nodiscard]] bool has_state() const { return cleave::has_state(*loaded_); }

 private:
  void start_workers();
  void start_peers();
  [[nodiscard]] std::string name_of_segment(std::size_t segment) const;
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
  std::shared_ptr<Admission> admission_;
  pid_t process_ = ::getpid();
};

}  // namespace cleave
