#include "service.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/functional.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <cleave/cleave.h>

#include <algorithm>
#include <charconv>
#include <ranges>

namespace server {
namespace {

using Outputs = std::vector<std::pair<std::string, at::Tensor>>;

Port parse_port(std::string_view text) {
  const std::size_t colon = std::min(text.find(':'), text.size());
  Port port{"", dtype_of(text.substr(0, colon)), {}};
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

Outputs outputs_in(const c10::IValue& result) {
  Outputs outputs;
  collect_outputs(result, "", outputs);
  std::erase_if(outputs, [](const auto& output) { return !output.second.defined(); });
  return outputs;
}

/// The sizes and dtypes of the tensors with which an example of the plan starts.
std::vector<Port> ports_in(const cleave::Plan::Example& example) {
  std::vector<Port> ports;
  for (const Json& argument : Json::parse(example.arguments)) {
    const Json value = argument.contains("keyword") ? argument.value("value", Json()) : argument;
    if (!value.contains("shape")) {
      break;
    }
    ports.push_back({"", dtype_named(value["dtype"].get<std::string>()), value["shape"]});
  }
  return ports;
}

/// Triton's parameter, in microseconds.
cleave::RequestOptions with_timeout(const Json& request) {
  const Json parameters = request.value("parameters", Json());
  const Json timeout = parameters.is_object() ? parameters.value("timeout", Json(0U)) : Json(0U);
  if (!timeout.is_number_unsigned() || timeout > std::uint64_t{1} << 50) {
    throw Refusal(400, "the timeout must be a number of microseconds");
  }
  if (timeout == 0) {
    return {};
  }
  return {.deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(timeout.get<std::int64_t>())};
}

}  // namespace

Service::Service(cleave::Pipeline& pipeline, std::string name, const std::vector<std::string>& inputs,
                 int longest_queue)
    : pipeline_(pipeline),
      name_(std::move(name)),
      most_pending_((pipeline.in_flight() * pipeline.max_batch()) + longest_queue) {
  const cleave::Plan plan = cleave::plan_of(pipeline.module()).value_or(cleave::Plan());
  for (const cleave::Plan::Example& example : plan.examples) {
    if (example.method == "forward") {
      planned_.push_back(ports_in(example));
    }
  }
  inputs_ = c10::fmap(inputs, parse_port);
  if (inputs.empty() && !planned_.empty()) {
    inputs_ = c10::fmap(planned_.front(), [](const Port& each) {
      return Port{"", each.dtype, std::vector<std::int64_t>(each.shape.size(), -1)};
    });
  }
  const std::vector<c10::Argument>& arguments =
      pipeline.module().get_method("forward").function().getSchema().arguments();
  if (inputs_.size() >= arguments.size()) {
    throw std::runtime_error("there are more inputs than forward has arguments");
  }
  if (inputs_.empty() && arguments.size() > 1) {
    throw std::runtime_error("the plan has no example that starts with a tensor; give each argument with --input");
  }
  bool varies = false;
  std::vector<at::Tensor> example;
  for (Port& port : inputs_) {
    const std::size_t place = example.size();
    port.name = arguments[place + 1].name();
    const bool is_planned =
        !planned_.empty() && place < planned_[0].size() && planned_[0][place].shape.size() == port.shape.size();
    std::vector<std::int64_t> sizes = port.shape;
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] < 0) {
        varies = true;
        sizes[dim] = is_planned ? planned_[0][place].shape[dim] : 2;  // An exported model's sizes may start at 2.
      }
    }
    example.push_back(at::zeros(sizes, port.dtype));
  }
  for (const auto& [output, tensor] : outputs_in(pipeline.submit({example.begin(), example.end()}).get())) {
    outputs_.push_back(
        {output, tensor.scalar_type(), varies ? std::vector<std::int64_t>(tensor.dim(), -1) : tensor.sizes().vec()});
  }
  static_cast<void>(metadata());  // It throws for a dtype that the protocol lacks.
}

void Service::check_planned(const std::vector<at::Tensor>& inputs) const {
  const auto holds_them = [&](const std::vector<Port>& example) {
    for (std::size_t at = 0; at < std::min(inputs.size(), example.size()); ++at) {
      if (!std::ranges::equal(inputs[at].sizes(), example[at].shape, std::less_equal())) {
        return false;
      }
    }
    return true;
  };
  if (!planned_.empty() && std::ranges::none_of(planned_, holds_them)) {
    throw Refusal(400, "the inputs are larger than the plan holds, which is " + planned_shapes().dump() +
                           "; send smaller ones, or plan with a larger example");
  }
}

Json Service::planned_shapes() const {
  return c10::fmap(planned_, [](const std::vector<Port>& example) {
    return c10::fmap(example, [](const Port& each) { return each.shape; });
  });
}

Json Service::metadata() const {
  return {{"name", name_},
          {"versions", {"1"}},
          {"platform", "pytorch_torchscript"},
          {"inputs", c10::fmap(inputs_, describe)},
          {"outputs", c10::fmap(outputs_, describe)},
          {"parameters", {{"max_shapes", planned_shapes()}, {"max_batch", pipeline_.max_batch()}}}};
}

Service::Answer Service::infer(std::string_view head, std::string_view binary) {
  const auto leave = c10::make_scope_exit([&] { --pending_; });
  if (++pending_ > most_pending_) {
    throw Refusal(429, "the queue is full; try again later");
  }
  const Json request = parse_request(head);
  const std::vector<at::Tensor> inputs = read_inputs(request, binary, inputs_);
  std::vector<Wish> wishes = read_wishes(request, outputs_);
  check_planned(inputs);
  Outputs outputs;
  run_model([&, options = with_timeout(request)] {
    std::future<c10::IValue> result;
    {
      ++waiting_;
      const auto stop_waiting = c10::make_scope_exit([&] { --waiting_; });
      result = pipeline_.submit({inputs.begin(), inputs.end()}, options);
    }
    outputs = outputs_in(result.get());
  });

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
