#pragma once

#include <cleave/inputs.h>

/// The examples that a plan records. A plan ships inside its split, so it has none of the user's data: no tensor's
/// elements, no list of numbers, and no text but those of the model's own code.
namespace cleave {

/// An example's outline: JSON with the shapes and dtypes of its arguments. `public_values` are recorded as they are.
///
/// An exported method gives `keywords`: a name for each argument that is one, and "" for the others. The outline then
/// has those, and tells lists from tuples, so that Python can export the model again in the same way.
std::string outline_example(const Inputs& example, const std::vector<c10::IValue>& public_values,
                            const std::optional<std::vector<std::string>>& keywords = std::nullopt);

/// Rebuilds arguments from an outline, with tensors of zeros. Throws for a value that the outline left out.
Inputs stand_in_example(const std::string& outline);

/// The number of elements in each tensor of an outline.
std::vector<std::int64_t> elements_in(const std::string& outline);

/// The sizes of each tensor of an outline.
std::vector<std::vector<std::int64_t>> shapes_in(const std::string& outline);

/// Whether an outline left no value out, so that `stand_in_example` can rebuild it.
bool is_complete(const std::string& outline);

/// What an outline says of one argument's tensors, beyond their sizes.
struct ArgumentForm {
  bool is_host_only = false;  ///< A tensor in it is sparse or quantized.
  bool is_expanded = false;
};

std::vector<ArgumentForm> forms_in(const std::string& outline);

}  // namespace cleave
