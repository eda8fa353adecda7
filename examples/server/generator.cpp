#include "generator.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace server {
namespace {

cleave::PipelineOptions for_method(const std::string& method, std::int64_t in_flight, double timeout) {
  return {.method = method, .in_flight = in_flight, .timeout = timeout};
}

std::vector<std::int64_t> read_ids(const Json& list, const std::string& name, std::int64_t vocabulary) {
  const auto is_id = [&](const Json& each) {
    return each.is_number_unsigned() && std::cmp_less(each.get<std::uint64_t>(), vocabulary);
  };
  if (!list.is_array() || !std::ranges::all_of(list, is_id)) {
    throw Refusal(400, name + " must be a list of token ids, from 0 to " + std::to_string(vocabulary - 1));
  }
  return list;
}

}  // namespace

bool Generator::is_decoder(const torch::jit::Module& module) {
  return cleave::plan_of(module).value_or(cleave::Plan()).limits.contains("max_piece");
}

Generator::Generator(const torch::jit::Module& decoder, const cleave::PipelineOptions& options, int longest_queue)
    : decoder_(decoder),
      plan_(cleave::plan_of(decoder).value_or(cleave::Plan())),
      prefill_(decoder, for_method("prefill", 1, options.timeout)),
      decode_(decoder, for_method("decode", plan_.in_flight, options.timeout)),
      most_places_(plan_.in_flight + longest_queue) {
  c10::IValue cache = empty_cache();
  vocabulary_ = extend(at::tensor(std::int64_t{0}).view({1, 1}), cache).size(-1);
}

Generator::Request Generator::read(const Json& body) const {
  // Triton takes parameters at the top too.
  Json fields = body.value("parameters", Json::object());
  if (!fields.is_object()) {
    throw Refusal(400, "the parameters must be a JSON object");
  }
  fields.update(body);
  for (const auto& field : fields.items()) {
    constexpr std::array<std::string_view, 6> kKnown{"id",         "input_ids", "parameters",
                                                     "max_tokens", "stop_ids",  "stream"};
    if (std::ranges::count(kKnown, field.key()) == 0) {
      throw Refusal(400, "there is no field '" + field.key().substr(0, 99) +
                             "'; this server takes input_ids, max_tokens and stop_ids, and picks the likeliest token");
    }
  }
  Request request{read_ids(fields.value("input_ids", Json()), "input_ids", vocabulary_), 0,
                  read_ids(fields.value("stop_ids", Json::array()), "stop_ids", vocabulary_)};
  const std::int64_t room = max_length() - std::ssize(request.prompt);
  if (request.prompt.empty() || room < 1) {
    throw Refusal(400, "input_ids must have from 1 to " + std::to_string(max_length() - 1) + " tokens");
  }
  constexpr std::int64_t kUsualTokens = 16;
  const Json wanted = fields.value("max_tokens", Json(std::min(kUsualTokens, room)));
  if (!wanted.is_number_integer() || wanted < 1 || wanted > room) {
    throw Refusal(400, "max_tokens must be from 1 to " + std::to_string(room) + ", as the plan holds " +
                           std::to_string(max_length()) + " tokens with the prompt");
  }
  request.max_tokens = wanted;
  return request;
}

Generator::Place Generator::take_place() {
  Place place(nullptr, [this](void* /*nothing*/) { --places_; });
  if (++places_ > most_places_) {
    throw Refusal(429, "the queue is full; try again later");
  }
  return place;
}

c10::IValue Generator::empty_cache() const {
  const at::NoGradGuard no_gradients;
  return decoder_.get_method("start")({});
}

at::Tensor Generator::extend(const at::Tensor& tokens, c10::IValue& cache) {
  const bool is_step = tokens.size(1) == 1;
  std::unique_lock turn(turnstile_);
  const auto shared = is_step ? std::shared_lock(devices_) : std::shared_lock<std::shared_mutex>();
  const auto alone = is_step ? std::unique_lock<std::shared_mutex>() : std::unique_lock(devices_);
  turn.unlock();
  // The cache is moved all the way into the call, which then frees each tensor as it replaces it.
  cleave::Inputs arguments{tokens, c10::IValue()};
  arguments[1] = std::move(cache);
  const c10::IValue result = (is_step ? decode_ : prefill_).submit(std::move(arguments)).get();
  cache = result.toTupleRef().elements()[1];
  return result.toTupleRef().elements()[0].toTensor();
}

void Generator::generate(const Request& request, const std::function<bool()>& is_wanted,
                         const std::function<void(std::int64_t)>& take) {
  {
    ++waiting_;
    const auto leave_the_queue = c10::make_scope_exit([&] { --waiting_; });
    std::unique_lock lock(mutex_);
    while (!has_room_.wait_for(lock, std::chrono::milliseconds(100), [&] { return running_ < most_sequences(); })) {
      if (!is_wanted()) {
        return;
      }
    }
    ++running_;
  }
  const auto make_room = c10::make_scope_exit([&] {
    const std::scoped_lock lock(mutex_);
    --running_;
    has_room_.notify_one();
  });

  c10::IValue cache = empty_cache();
  std::vector<std::int64_t> tokens = request.prompt;
  for (std::int64_t made = 0; made < request.max_tokens; ++made) {
    at::Tensor logits;
    for (const at::Tensor& piece : at::tensor(tokens).view({1, -1}).split(plan_.limits.at("max_piece"), /*dim=*/1)) {
      if (!is_wanted()) {
        return;
      }
      logits = extend(piece, cache);
    }
    // `argmax` would start ATen's threads, which then spin on the cores that the stages need.
    tokens = {std::get<1>(logits.max(/*dim=*/-1)).item<std::int64_t>()};
    take(tokens.front());
    if (std::ranges::count(request.stop_ids, tokens.front()) > 0) {
      return;
    }
  }
}

}  // namespace server
