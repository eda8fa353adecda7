#include "frontend/inputs.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <unistd.h>

#include <algorithm>

#include "ir/values.h"
#include "support/fail.h"
#include "support/files.h"
#include "support/text.h"

namespace cleave {
namespace {

Bytes host_memory() {
  return ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGE_SIZE);
}

std::vector<std::int64_t> parse_sizes(std::string_view whole, std::string_view text) {
  if (text.size() >= 2 &&
      ((text.front() == '(' && text.back() == ')') || (text.front() == '[' && text.back() == ']'))) {
    text = trimmed(text.substr(1, text.size() - 2));
    if (text.ends_with(',')) {
      text.remove_suffix(1);
    }
    if (text.empty()) {
      return {};
    }
  }
  std::vector<std::int64_t> sizes;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find_first_of("x,", start), text.size());
    sizes.push_back(parse_integer(trimmed(text.substr(start, end - start))).value_or(-1));
    if (sizes.back() < 0) {
      fail("'{}' is not a shape\n  write sizes with x between them, and perhaps a dtype: 1x3x224x224 or 2x16:int64",
           whole);
    }
    start = end + 1;
  }
  return sizes;
}

void refuse_other_formats(const std::filesystem::path& path, std::string_view bytes) {
  const auto refuse = [&](std::string_view format, std::string_view tensors) {
    fail(
        "the inputs {} are {}, and Cleave reads only what torch.save writes\n  convert them: torch.save({}, "
        "'inputs.pt')",
        path.string(), format, tensors);
  };
  constexpr std::size_t kFirstName = 30;  // Where a zip file names its first entry.
  constexpr std::size_t kFirstNameLength = 26;
  if (bytes.starts_with("\x93NUMPY")) {
    refuse("a NumPy array", "torch.from_numpy(numpy.load(path))");
  }
  if (bytes.starts_with("PK") && bytes.size() > kFirstName &&
      bytes.substr(kFirstName, static_cast<unsigned char>(bytes[kFirstNameLength])).ends_with(".npy")) {
    refuse("a NumPy archive", "{name: torch.from_numpy(array) for name, array in numpy.load(path).items()}");
  }
  if (bytes.size() > 8 && bytes[7] == '\0' && bytes[8] == '{') {
    refuse("a safetensors file", "safetensors.torch.load_file(path)");
  }
}

}  // namespace

at::ScalarType parse_dtype(std::string_view whole, std::string_view name) {
  if (name.starts_with("torch.")) {
    name.remove_prefix(std::string_view("torch.").size());
  }
  for (const at::ScalarType dtype : kDtypes) {
    const auto [usual, legacy] = c10::getDtypeNames(dtype);
    if (!name.empty() && (name == usual || name == legacy)) {
      return dtype;
    }
  }
  fail("'{}' has the unknown dtype '{}'\n  use one such as float32, float16, bfloat16, int64, int32 or bool", whole,
       name);
}

Shape parse_shape(std::string_view specification) {
  const std::string lower = replaced(lower_case(specification), "\u00d7", "x");
  const std::string_view text = lower;
  const std::size_t colon = text.find(':');
  return {parse_sizes(specification, trimmed(text.substr(0, colon))),
          colon == std::string::npos ? at::kFloat : parse_dtype(specification, trimmed(text.substr(colon + 1)))};
}

void require_room(std::string_view what, const Shape& shape) {
  auto bytes = static_cast<double>(c10::elementSize(shape.dtype));
  for (const std::int64_t size : shape.sizes) {
    bytes *= static_cast<double>(size);
  }
  if (bytes > static_cast<double>(host_memory()) / 2) {
    fail("the input {} is too large for this machine's memory\n  check its sizes", what);
  }
}

at::Tensor random_input(std::string_view what, const Shape& shape, const at::Generator& generator) {
  require_room(what, shape);
  const auto& [sizes, dtype] = shape;
  try {
    return c10::isIntegralType(dtype, /*includeBool=*/true) ? at::randint(2, sizes, generator, dtype)
                                                            : at::randn(sizes, generator, dtype);
  } catch (const c10::NotImplementedError&) {
    fail("PyTorch draws no random numbers for the input {}\n  give a tensor of that dtype with --inputs", what);
  } catch (const c10::Error&) {
    fail("the input {} is too large for this machine's memory\n  check its sizes", what);
  }
}

Inputs make_inputs(const std::vector<std::string>& specifications) {
  const at::Generator generator = at::detail::createCPUGenerator(0);
  Inputs inputs;
  for (const std::string& specification : specifications) {
    inputs.emplace_back(random_input(specification, parse_shape(specification), generator));
  }
  return inputs;
}

Inputs read_inputs(const std::filesystem::path& path) {
  const std::string bytes = read_file(path, "inputs", host_memory() / 3);  // Loading copies them twice.
  refuse_other_formats(path, bytes);
  try {
    const c10::IValue value = torch::jit::pickle_load({bytes.begin(), bytes.end()});
    return value.isTuple() ? value.toTupleRef().elements().vec() : Inputs{value};
  } catch (const std::exception&) {
    fail(
        "cannot read the inputs {}: it is damaged, or holds more than tensors, numbers, strings and containers\n"
        "  write the arguments as a tuple, with tensors on the cpu: torch.save((x, y), path)",
        path.string());
  }
}

}  // namespace cleave
