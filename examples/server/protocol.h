#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

/// Tensors in KServe's v2 inference protocol, with its binary extension.
namespace server {

using Json = nlohmann::json;

/// Becomes a reply with this status.
struct Refusal : std::runtime_error {
  Refusal(int code, const std::string& why) : std::runtime_error(why), status(code) {}
  int status;
};

/// An input or an output of the model. A size of -1 may be any.
struct Port {
  std::string name;
  c10::ScalarType dtype;
  std::vector<std::int64_t> shape;
};

/// "FP32". Throws for what the protocol has no name for.
std::string datatype_of(c10::ScalarType dtype);
c10::ScalarType dtype_of(std::string_view datatype);
/// The same for PyTorch's name: "float32".
c10::ScalarType dtype_named(std::string_view name);

/// Throws unless the JSON is an object, with an id that is a string if it has one.
Json parse_request(std::string_view head);

/// Runs a call of the model, and turns its errors into refusals. 503 says that the pipeline has failed.
void run_model(const std::function<void()>& work);

Json describe(const Port& port);

/// A tensor for each port, in their order. `binary` is what follows the JSON in the body.
std::vector<at::Tensor> read_inputs(const Json& request, std::string_view binary, const std::vector<Port>& ports);

/// An output that a request asks for.
struct Wish {
  std::string name;
  bool is_binary;
};

/// All the ports, if the request names none.
std::vector<Wish> read_wishes(const Json& request, const std::vector<Port>& ports);

/// An entry of a response's outputs. Binary data is appended to `binary`.
Json write_output(const std::string& name, const at::Tensor& tensor, bool is_binary, std::string& binary);

}  // namespace server
