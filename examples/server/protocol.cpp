#include "protocol.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/util/safe_numerics.h>
#include <cleave/error.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace server {
namespace {

constexpr std::array<std::pair<std::string_view, c10::ScalarType>, 10> kDatatypes{{{"BOOL", c10::kBool},
                                                                                   {"UINT8", c10::kByte},
                                                                                   {"INT8", c10::kChar},
                                                                                   {"INT16", c10::kShort},
                                                                                   {"INT32", c10::kInt},
                                                                                   {"INT64", c10::kLong},
                                                                                   {"FP16", c10::kHalf},
                                                                                   {"BF16", c10::kBFloat16},
                                                                                   {"FP32", c10::kFloat},
                                                                                   {"FP64", c10::kDouble}}};

void require(bool holds, const std::string& why) {
  if (!holds) {
    throw Refusal(400, why);
  }
}

bool is_finite(const at::Tensor& tensor) {
  return tensor.isfinite().all().item<bool>();
}

/// Null, unless `object` is one that has the key.
const Json& field(const Json& object, const char* key) {
  static const Json kNull;
  return object.is_object() && object.contains(key) ? object[key] : kNull;
}

std::size_t place_of(const Json& entry, const std::vector<Port>& ports, const std::string& kind) {
  const Json& name = field(entry, "name");
  require(name.is_string(), "an " + kind + " has no name");
  const auto found = std::ranges::find(ports, name.get_ref<const std::string&>(), &Port::name);
  require(found != ports.end(),
          "the model has no " + kind + " '" + name.get<std::string>().substr(0, 99) + "'; see its metadata");
  return found - ports.begin();
}

std::vector<std::int64_t> read_shape(const Json& shape, const Port& port) {
  const std::string wrong = port.name + " must have the shape " + Json(port.shape).dump();
  require(shape.is_array() && shape.size() == port.shape.size(), wrong);
  std::vector<std::int64_t> sizes;
  for (const Json& size : shape) {
    require(size.is_number_unsigned() && size <= INT32_MAX &&
                (port.shape[sizes.size()] < 0 || size == port.shape[sizes.size()]),
            wrong);
    sizes.push_back(size);
  }
  return sizes;
}

/// The data may be flat, or nested as deep as the shape.
template <class Number>
void flatten(const Json& data, std::size_t depth, const Port& port, std::vector<Number>& numbers) {
  for (const Json& item : data) {
    if (item.is_array() && depth > 1) {
      flatten(item, depth - 1, port, numbers);
      continue;
    }
    const bool is_whole =
        item.is_number_integer() && !(item.is_number_unsigned() && item.get<std::uint64_t>() > INT64_MAX);
    if (!(port.dtype == c10::kBool ? item.is_boolean() : std::is_integral_v<Number> ? is_whole : item.is_number())) {
      throw Refusal(400, "the data of " + port.name + " has an item that is no " + datatype_of(port.dtype));
    }
    numbers.push_back(item.is_boolean() ? item.get<bool>() : item.get<Number>());
  }
}

template <class Number>
at::Tensor read_numbers(const Json& data, const Port& port) {
  require(data.is_array(), port.name + " has neither data nor a binary_data_size");
  std::vector<Number> numbers;
  flatten(data, port.shape.size(), port, numbers);
  const at::Tensor wide = at::tensor(c10::ArrayRef(numbers));
  at::Tensor tensor = wide.to(port.dtype);
  require(std::is_integral_v<Number> ? tensor.to(c10::kLong).equal(wide) : is_finite(tensor),
          "the data of " + port.name + " is out of range");
  return tensor;
}

at::Tensor read_tensor(const Json& input, std::string_view& binary, const Port& port) {
  require(field(input, "datatype") == datatype_of(port.dtype),
          port.name + " must have the datatype " + datatype_of(port.dtype));
  const std::vector<std::int64_t> sizes = read_shape(field(input, "shape"), port);
  const std::string mismatch = "the data of " + port.name + " does not match its shape";
  std::uint64_t count = 0;
  require(!c10::safe_multiplies_u64(sizes, &count) && count <= INT64_MAX / 8, mismatch);
  // The body's length limits no size of an empty tensor, and a sum over the zero would make all that the others say.
  constexpr std::uint64_t kLargestEmpty = 1 << 20;
  std::vector<std::int64_t> others = sizes;
  std::erase(others, 0);
  std::uint64_t extent = 0;
  require(count > 0 || (!c10::safe_multiplies_u64(others, &extent) && extent <= kLargestEmpty),
          port.name + " is empty, and its other sizes are too large");
  const Json& bytes = field(field(input, "parameters"), "binary_data_size");
  if (bytes.is_null()) {
    const Json& data = field(input, "data");
    const at::Tensor flat =
        c10::isFloatingType(port.dtype) ? read_numbers<double>(data, port) : read_numbers<std::int64_t>(data, port);
    require(std::cmp_equal(flat.numel(), count), mismatch);
    return flat.view(sizes);
  }
  const std::size_t size = count * c10::elementSize(port.dtype);
  require(bytes == size && size <= binary.size(), mismatch);
  const at::Tensor tensor = at::empty(sizes, port.dtype == c10::kBool ? c10::kByte : port.dtype);
  std::ranges::copy(binary.substr(0, size), static_cast<char*>(tensor.data_ptr()));
  binary.remove_prefix(size);
  return tensor.to(port.dtype);
}

template <class Number>
Json list_of(const at::Tensor& tensor) {
  const at::Tensor numbers = tensor.to(c10::CppTypeToScalarType<Number>());
  return std::vector<Number>(numbers.const_data_ptr<Number>(), numbers.const_data_ptr<Number>() + numbers.numel());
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

std::string datatype_of(c10::ScalarType dtype) {
  const auto* const found = std::ranges::find(kDatatypes, dtype, [](const auto& each) { return each.second; });
  require(found != kDatatypes.end(), c10::str("the protocol has no datatype for ", dtype));
  return std::string(found->first);
}

c10::ScalarType dtype_of(std::string_view datatype) {
  const auto* const found = std::ranges::find(kDatatypes, datatype, [](const auto& each) { return each.first; });
  require(found != kDatatypes.end(), c10::str("'", datatype, "' is no datatype; write FP32, INT64, BOOL or the like"));
  return found->second;
}

c10::ScalarType dtype_named(std::string_view name) {
  const auto* const found =
      std::ranges::find(kDatatypes, name, [](const auto& each) { return c10::getDtypeNames(each.second).first; });
  require(found != kDatatypes.end(), c10::str("the protocol has no datatype for ", name));
  return found->second;
}

Json parse_request(std::string_view head) {
  Json request = parse_head(head);
  require(request.is_object() && (!request.contains("id") || request["id"].is_string()),
          "the body must be a JSON object, whose id is a string if it has one");
  return request;
}

void run_model(const std::function<void()>& work) {
  try {
    work();
  } catch (const cleave::Error& error) {
    throw Refusal(503, error.what());
  } catch (const cleave::DeadlineExceeded&) {
    throw Refusal(504, "the request's timeout has passed");
  } catch (const std::exception& error) {
    throw Refusal(400, "the model fails on these inputs: " + last_line(error.what()));
  }
}

Json describe(const Port& port) {
  return {{"name", port.name}, {"datatype", datatype_of(port.dtype)}, {"shape", port.shape}};
}

std::vector<at::Tensor> read_inputs(const Json& request, std::string_view binary, const std::vector<Port>& ports) {
  require(field(request, "inputs").is_array(), "the request has no list of inputs");
  std::vector<at::Tensor> tensors(ports.size());
  for (const Json& input : request["inputs"]) {
    const std::size_t place = place_of(input, ports, "input");
    require(!tensors[place].defined(), "the request has " + ports[place].name + " twice");
    tensors[place] = read_tensor(input, binary, ports[place]);
  }
  for (std::size_t place = 0; place < ports.size(); ++place) {
    require(tensors[place].defined(), "the request lacks the input " + ports[place].name);
  }
  require(binary.empty(), "the body has more binary data than its inputs take");
  return tensors;
}

std::vector<Wish> read_wishes(const Json& request, const std::vector<Port>& ports) {
  const bool all_binary = field(field(request, "parameters"), "binary_data_output") == true;
  const Json& outputs = field(request, "outputs");
  require(outputs.is_null() || outputs.is_array(), "the request's outputs are no list");
  std::vector<Wish> wishes;
  for (std::size_t port = 0; outputs.empty() && port < ports.size(); ++port) {
    wishes.push_back({ports[port].name, all_binary});
  }
  for (const Json& output : outputs) {
    const std::string& name = ports[place_of(output, ports, "output")].name;
    require(std::ranges::count(wishes, name, &Wish::name) == 0, "the request asks for " + name + " twice");
    const Json& own = field(field(output, "parameters"), "binary_data");
    wishes.push_back({name, own.is_boolean() ? own.get<bool>() : all_binary});
  }
  return wishes;
}

Json write_output(const std::string& name, const at::Tensor& tensor, bool is_binary, std::string& binary) {
  const at::Tensor dense = tensor.cpu().contiguous();
  Json output = describe({name, dense.scalar_type(), dense.sizes().vec()});
  if (is_binary) {
    binary.append(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
    output["parameters"] = {{"binary_data_size", dense.nbytes()}};
  } else {
    require(is_finite(dense), name + " has NaN or an infinity, which JSON cannot hold; ask for it as binary data");
    output["data"] = dense.is_floating_point()           ? list_of<double>(dense)
                     : dense.scalar_type() == c10::kBool ? list_of<bool>(dense)
                                                         : list_of<std::int64_t>(dense);
  }
  return output;
}

}  // namespace server
