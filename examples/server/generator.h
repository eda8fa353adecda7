#pragma once

#include <cleave/cleave.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <shared_mutex>

#include "protocol.h"

namespace server {

/// Greedy generation from a saved decoder, without the HTTP. Each sequence has a thread and a cache of its own. Their
/// steps go through one pipeline, so that while one sequence is on the second device, another is on the first.
class Generator {
 public:
  struct Request {
    std::vector<std::int64_t> prompt;
    std::int64_t max_tokens;
    std::vector<std::int64_t> stop_ids;
  };

  /// A sequence's place among those that run or wait.
  using Place = std::shared_ptr<void>;

  static bool is_decoder(const torch::jit::Module& module);

  Generator(const torch::jit::Module& decoder, const cleave::PipelineOptions& options, int longest_queue);

  /// Throws a Refusal for a request that the decoder cannot take.
  [[nodiscard]] Request read(const Json& body) const;

  /// Throws a Refusal if the queue is full.
  Place take_place();

  /// Waits for room for one more cache, and gives `take` each new token. It ends early once `is_wanted` is false.
  void generate(const Request& request, const std::function<bool()>& is_wanted,
                const std::function<void(std::int64_t)>& take);

  [[nodiscard]] std::vector<cleave::Pipeline*> pipelines() { return {&prefill_, &decode_}; }
  [[nodiscard]] std::int64_t waiting() const { return waiting_; }
  [[nodiscard]] std::int64_t most_sequences() const { return plan_.in_flight; }
  [[nodiscard]] std::int64_t max_length() const { return plan_.limits.at("max_length"); }

 private:
  /// Appends tokens, at most `max_piece` of them, and returns the logits of the next one.
  at::Tensor extend(const at::Tensor& tokens, c10::IValue& cache);
  [[nodiscard]] c10::IValue empty_cache() const;

  torch::jit::Module decoder_;
  cleave::Plan plan_;
  cleave::Pipeline prefill_;
  cleave::Pipeline decode_;
  std::int64_t vocabulary_ = 0;
  std::int64_t most_places_;
  std::atomic<std::int64_t> places_ = 0;
  std::atomic<std::int64_t> waiting_ = 0;

  std::mutex mutex_;
  std::condition_variable has_room_;
  std::int64_t running_ = 0;

  // The plan has room for the steps of several sequences, or for one piece of a prompt. A piece holds the turnstile
  // while it waits for the steps under way, so that later ones cannot starve it.
  std::mutex turnstile_;
  std::shared_mutex devices_;
};

}  // namespace server
