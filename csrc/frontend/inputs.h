#pragma once

#include <cleave/inputs.h>

#include <filesystem>
#include <string_view>

namespace cleave {

struct Shape {
  std::vector<std::int64_t> sizes;
  at::ScalarType dtype;
};

/// Reads SHAPE[:DTYPE], as in "2x16:int64" or "(2, 16)".
Shape parse_shape(std::string_view specification);

/// Throws for an input that would take over half of this machine's memory, before the system kills the process for it.
void require_room(std::string_view what, const Shape& shape);

/// Reads a dtype such as "float32" or "torch.long". `whole` is the text that it came from, for the error.
at::ScalarType parse_dtype(std::string_view whole, std::string_view name);

/// Floats are normal, and integers are 0 or 1, which any table has rows for. `what` names the input in errors.
at::Tensor random_input(std::string_view what, const Shape& shape, const at::Generator& generator);

/// A random tensor for each SHAPE[:DTYPE], such as "1x3x224x224" or "2x16:int64". They are the same each time, and the
/// default generator is left alone.
Inputs make_inputs(const std::vector<std::string>& specifications);

/// Reads what `torch.save` wrote: a tuple of arguments, or any other value as the only one. `bind_example` takes a
/// lone dict for keywords.
Inputs read_inputs(const std::filesystem::path& path);

}  // namespace cleave
