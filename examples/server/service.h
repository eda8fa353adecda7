#pragma once

#include <cleave/pipeline.h>

#include <atomic>

#include "protocol.h"

namespace server {

/// One model behind the protocol, without the HTTP. Threads may share one.
class Service {
 public:
  struct Answer {
    Json head;
    std::optional<std::string> binary;  ///< What follows the head, if any output was asked for in that form.
  };

  /// `inputs` are the first arguments of `forward`, each as "FP32:-1x3x224x224". Without any, they are the tensors of
  /// the plan's example. One request of zeros shows that they suit the model, and what its outputs are.
  Service(cleave::Pipeline& pipeline, std::string name, const std::vector<std::string>& inputs, int longest_queue);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] Json metadata() const;

  /// Throws a Refusal, with status 503 once the pipeline has failed.
  Answer infer(std::string_view head, std::string_view binary);

  [[nodiscard]] std::int64_t most_pending() const { return most_pending_; }
  /// The requests that wait for room in the pipeline's own queue.
  [[nodiscard]] std::int64_t waiting() const { return waiting_; }

 private:
  void check_planned(const std::vector<at::Tensor>& inputs) const;
  [[nodiscard]] Json planned_shapes() const;

  cleave::Pipeline& pipeline_;
  std::string name_;
  std::vector<std::vector<Port>> planned_;  ///< The first arguments of each of the plan's examples.
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  std::int64_t most_pending_;
  std::atomic<std::int64_t> pending_ = 0;
  std::atomic<std::int64_t> waiting_ = 0;
};

}  // namespace server
