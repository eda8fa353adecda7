#pragma once

#include <cleave/pipeline.h>

#include <array>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace server {

/// What the server tells Prometheus. Thread-safe.
class Metrics {
 public:
  explicit Metrics(std::string model) : model_(std::move(model)) {}

  /// `route` is "infer", "generate" or "generate_stream".
  void note_request(const std::string& route, int status, double seconds);

  /// In Prometheus's text format. `waiting` counts the requests that are not in any of the pipelines yet.
  [[nodiscard]] std::string text(const std::vector<const cleave::Pipeline*>& pipelines, std::int64_t waiting) const;

 private:
  std::string model_;
  mutable std::mutex mutex_;
  std::map<std::pair<std::string, int>, std::int64_t> requests_;
  std::map<double, std::int64_t> latencies_;  ///< By the bucket's upper bound.
  double latency_sum_ = 0;
};

}  // namespace server
