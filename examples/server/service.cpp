#include "service.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/functional.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <charconv>
#include <ranges>

namespace server {
namespace {

using Outputs = std::vector<std::pair<std::string, at::Tensor>>;

Port parse_port(const std::string& name, std::string_view text) {
  const std::size_t colon = std::min(text.find(':'), text.size());
  Port port{name, dtype_of(text.substr(0, colon)), {}};
  for (const auto piece : std::views::split(text.substr(std::min(colon + 1, text.size())), 'x')) {
    std::int64_t& size = port.shape.emplace_back(-2);
    if (std::from_chars(piece.data(), piece.data() + piece.size(), size).ptr != piece.data() + piece.size() ||
        size < -1) {
      throw std::runtime_error("'" + std::string(text) + "' has no shape; write it like FP32:-1x3x224x224");
    }
  }
  return port;
}

/// A number or a list of numbers as a tensor. Nothing for a value that is neither, nor a tensor, nor None.
std::optional<at::Tensor> as_tensor(const c10::IValue& value) {
  if (value.isScalar()) {
    return at::scalar_to_tensor(value.toScalar());
  }
  if (value.isIntList()) {
    return at::tensor(value.toIntVector());
  }
  if (value.isDoubleList()) {
    return at::tensor(value.toDoubleVector());
  }
  if (value.isBoolList()) {
    const std::vector<bool> flags = value.toBoolList().vec();
    return at::tensor(std::vector<std::int64_t>(flags.begin(), flags.end())).to(c10::kBool);
  }
  if (value.isNone()) {
    return at::Tensor();
  }
  return value.isTensor() ? std::optional(value.toTensor()) : std::nullopt;
}

/// A dict's values are named by their keys, if those are free, and others by their place, as Triton names them:
/// output__0, output__1. None keeps a place.
void collect_outputs(const c10::IValue& value, const std::string& key, Outputs& outputs) {
  if (const std::optional<at::Tensor> tensor = as_tensor(value)) {
    const bool has_name = !key.empty() && std::ranges::count(outputs, key, &Outputs::value_type::first) == 0;
    outputs.emplace_back(has_name ? key : "output__" + std::to_string(outputs.size()), *tensor);
  } else if (value.isTuple() || value.isList()) {
    for (const c10::IValue& item : value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
      collect_outputs(item, "", outputs);
    }
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      collect_outputs(entry.value(), entry.key().isString() ? entry.key().toStringRef() : "", outputs);
    }
  } else {
    throw std::runtime_error("the model returns a " + value.type()->annotation_str() +
                             ", and only tensors and numbers can be served");
  }
}

Outputs run(cleave::Pipeline& pipeline, const std::vector<at::Tensor>& inputs) {
  Outputs outputs;
  collect_outputs(pipeline.submit({inputs.begin(), inputs.end()}).get(), "", outputs);
  std::erase_if(outputs, [](const auto& output) { return !output.second.defined(); });
  return outputs;
}

/// Objects and arrays take far more memory than their text does.
Json parse_head(std::string_view head) {
  constexpr int kDeepest = 32;
  constexpr int kMostObjects = 4096;
  const auto limit = [objects = 0](int depth, Json::parse_event_t event, Json& /*value*/) mutable {
    if (depth > kDeepest || (event == Json::parse_event_t::object_start && ++objects > kMostObjects)) {
      throw Refusal(400, "the JSON is nested too deeply, or has too many objects");
    }
    return true;
  };
  try {
    return Json::parse(head, limit);
  } catch (const Json::parse_error& error) {
    const std::string_view rest = head.substr(std::min(error.byte - 1, head.size()));
    const bool is_not_finite = rest.starts_with("NaN") || rest.starts_with("Infinity");
    throw Refusal(400, "the body is no JSON object from byte " + std::to_string(error.byte) + " on" +
                           (is_not_finite ? ": JSON has no NaN or Infinity, so send that tensor as binary data" : ""));
  } catch (const Json::out_of_range&) {
    throw Refusal(400, "the body has a number that is too large for JSON");
  }
}

/// TorchScript's errors have their cause after a traceback that shows the model's code, and before any C++ frames.
std::string last_line(std::string_view text) {
  text = text.substr(0, text.find("\nException raised from"));
  text = text.substr(0, text.find_last_not_of('\n') + 1);
  return std::string(text.substr(text.rfind('\n') + 1));
}

}  // namespace

Service::Service(cleave::Pipeline& pipeline, std::string name, const std::vector<std::string>& inputs,
                 int longest_queue)
    : pipeline_(pipeline), name_(std::move(name)), most_pending_(pipeline.in_flight() + longest_queue) {
  const std::vector<c10::Argument>& arguments =
      pipeline.module().get_method("forward").function().getSchema().arguments();
  if (inputs.size() >= arguments.size()) {
    throw std::runtime_error("there are more inputs than forward has arguments");
  }
  bool varies = false;
  std::vector<at::Tensor> example;
  for (const std::string& text : inputs) {
    std::vector<std::int64_t> sizes =
        inputs_.emplace_back(parse_port(arguments[example.size() + 1].name(), text)).shape;
    varies = varies || std::ranges::count(sizes, -1) > 0;
    std::ranges::replace(sizes, -1, 2);  // The dynamic sizes of an exported model may start there.
    example.push_back(at::zeros(sizes, inputs_.back().dtype));
  }
  for (const auto& [output, tensor] : run(pipeline, example)) {
    outputs_.push_back(
        {output, tensor.scalar_type(), varies ? std::vector<std::int64_t>(tensor.dim(), -1) : tensor.sizes().vec()});
  }
  static_cast<void>(metadata());  // It throws for a dtype that the protocol lacks.
}

Json Service::metadata() const {
  return {{"name", name_},
          {"versions", {"1"}},
          {"platform", "pytorch_torchscript"},
          {"inputs", c10::fmap(inputs_, describe)},
          {"outputs", c10::fmap(outputs_, describe)}};
}

Service::Answer Service::infer(std::string_view head, std::string_view binary) {
  const auto leave = c10::make_scope_exit([&] { --pending_; });
  if (++pending_ > most_pending_) {
    throw Refusal(429, "the queue is full; try again later");
  }
  const Json request = parse_head(head);
  if (!request.is_object() || (request.contains("id") && !request["id"].is_string())) {
    throw Refusal(400, "the body must be a JSON object, whose id is a string if it has one");
  }
  const std::vector<at::Tensor> inputs = read_inputs(request, binary, inputs_);
  std::vector<Wish> wishes = read_wishes(request, outputs_);
  Outputs outputs;
  try {
    outputs = run(pipeline_, inputs);
  } catch (const cleave::Error& error) {
    throw Refusal(503, error.what());
  } catch (const std::exception& error) {
    throw Refusal(400, "the model fails on these inputs: " + last_line(error.what()));
  }

  Answer answer{{{"model_name", name_}, {"model_version", "1"}, {"outputs", Json::array()}}, {}};
  if (request.contains("id")) {
    answer.head["id"] = request["id"];
  }
  if (request.value("outputs", Json()).empty()) {  // This call may have results that the one on zeros lacked.
    const auto port_of = [](const auto& output) { return Port{output.first, output.second.scalar_type(), {}}; };
    wishes = read_wishes(request, c10::fmap(outputs, port_of));
  }
  std::string bytes;
  for (const Wish& wish : wishes) {
    if (const auto found = std::ranges::find(outputs, wish.name, &Outputs::value_type::first); found != outputs.end()) {
      answer.head["outputs"].push_back(write_output(wish.name, found->second, wish.is_binary, bytes));
    }
  }
  if (std::ranges::any_of(wishes, &Wish::is_binary)) {
    answer.binary = std::move(bytes);
  }
  return answer;
}

}  // namespace server
