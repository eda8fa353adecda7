#pragma once

#include <cleave/pipeline.h>

#include "runtime/executor/batcher.h"
#include "runtime/executor/request.h"
#include "runtime/executor/request_forms.h"

namespace cleave {

/// How a pipeline makes batches of its requests.
struct Batching {
  /// Throws for options that the method does not allow. `has_state`: it draws, prints, or writes what outlives a call.
  static Batching of(const jit::Module& split, const Plan& plan, const PipelineOptions& options, bool has_state);

  std::int64_t max_batch = 1;
  std::unique_ptr<RequestForms> forms{};  ///< Null if requests are neither joined nor cut.
};

/// Takes requests in. It cuts them into micro-batches or lets the batcher join them, hands the batches to the
/// scheduler, and gives each request its answer. Thread-safe.
///
/// The replies of the requests under way share it, as a stage that is left running may outlive the pipeline.
class Admission : public std::enable_shared_from_this<Admission>, Immovable {
 public:
  Admission(std::shared_ptr<const LoadedPlan> loaded, Send post, Scheduler& scheduler, PipelineOptions options,
            Batching batching, std::int64_t in_flight);

  /// Returns false if no room came within `patience`. In that case, and if it throws, `reply` is never called.
  bool submit(Inputs arguments, Reply reply, const RequestOptions& options, Duration patience);

  [[nodiscard]] Batcher& batcher() { return batcher_; }
  [[nodiscard]] std::int64_t max_batch() const { return batching_.max_batch; }

 private:
  class Submission;

  bool submit_whole(Inputs arguments, Reply reply, const RequestOptions& options, std::optional<Duration> patience);
  bool submit_in_parts(Inputs arguments, Reply reply, const RequestOptions& options, std::optional<Duration> patience);
  std::optional<BatchMask> mask_for_parts(const Inputs& arguments, bool may_block);
  void start(const std::shared_ptr<Batch>& batch);
  void finish(const std::shared_ptr<Batch>& batch, c10::IValue result, std::exception_ptr error);

  std::shared_ptr<const LoadedPlan> loaded_;
  Send post_;
  Scheduler& scheduler_;  ///< Not used once the batcher is stopped.
  PipelineOptions options_;
  Batching batching_;
  bool has_state_;
  BatchFinder batch_finder_;
  Batcher batcher_;
};

/// Whether any segment runs in the order of the requests.
bool has_state(const LoadedPlan& loaded);

}  // namespace cleave
