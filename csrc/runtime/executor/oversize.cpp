#include "runtime/executor/oversize.h"

#include <algorithm>

#include "frontend/example_json.h"
#include "frontend/machine.h"
#include "ir/values.h"
#include "support/text.h"

namespace cleave {
namespace {

std::exception_ptr with_note(const std::exception_ptr& error, const std::string& inputs) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    const std::string cause = root_cause(thrown.what());
    if (!says_out_of_memory(cause)) {
      return error;
    }
    // No cleave::Error, which would say that the pipeline has failed.
    return std::make_exception_ptr(std::runtime_error(fmt::format(
        "{}\n  out of memory, as the inputs {} are larger than the plan's example; plan with the largest inputs "
        "that the model will get",
        cause, inputs)));
  }
}

}  // namespace

OversizeNotes::OversizeNotes(const Plan& plan, const std::string& method) {
  for (const Plan::Example& example : plan.examples) {
    if (example.method == method) {
      planned_.push_back(elements_in(example.arguments));
    }
  }
}

Reply OversizeNotes::add_to(Reply reply, const Inputs& arguments, std::int64_t pieces) const {
  std::vector<std::int64_t> elements;
  const c10::IValue all = c10::ivalue::Tuple::create(arguments);
  for_each_tensor(all, [&](const at::Tensor& tensor) { elements.push_back(tensor.numel() / pieces); });
  const auto holds_them = [&](const std::vector<std::int64_t>& planned) {
    return elements.size() <= planned.size() &&
           std::equal(elements.begin(), elements.end(), planned.begin(), std::less_equal());
  };
  if (planned_.empty() || std::ranges::any_of(planned_, holds_them)) {
    return reply;
  }
  return [reply = std::move(reply), inputs = describe(all)](c10::IValue result, const std::exception_ptr& error) {
    reply(std::move(result), error ? with_note(error, inputs) : nullptr);
  };
}

}  // namespace cleave
