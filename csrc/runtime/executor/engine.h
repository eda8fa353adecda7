#pragma once

#include <cleave/pipeline.h>

#include <unistd.h>

#include "plan/stage_run.h"
#include "runtime/executor/batch_arguments.h"
#include "runtime/executor/request.h"

namespace cleave {

class Peers;

/// What is behind a `Pipeline`, with replies in place of futures. Threads may share one.
class Engine {
 public:
  /// `devices` are the plan's.
  Engine(const jit::Module& split, Plan plan, const std::vector<c10::Device>& devices, PipelineOptions options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  Engine(Engine&&) = delete;
  Engine& operator=(Engine&&) = delete;
  ~Engine();

  /// If this throws, there is no reply.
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
  /// Cancels what is left, and gives running segments `patience` to end. Returns the fault among the ranks, if any.
  std::string shut_down(const std::string& why, Duration patience);
  /// A forked child has none of the threads, and may have their locks held for good.
  [[nodiscard]] bool is_forked() const { return ::getpid() != process_; }
  void refuse_if_forked() const;

  Plan plan_;
  PipelineOptions options_;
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
