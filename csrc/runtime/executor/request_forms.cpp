#include "runtime/executor/request_forms.h"

#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "frontend/binding.h"
#include "frontend/example_json.h"
#include "ir/values.h"

namespace cleave {
namespace {

template <class T>
void append_bytes(const T& value, std::string& text) {
  text.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

/// `seen` has the argument's tensors so far. Returns false for a value that cannot be in a batch, such as an object.
bool append_form(const c10::IValue& value, std::int64_t rows, std::vector<const void*>& seen, std::string& text) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined() || !is_plain(tensor)) {
      return false;
    }
    text += 'T';
    append_bytes(std::ranges::find(seen, tensor.unsafeGetTensorImpl()) - seen.begin(), text);
    seen.push_back(tensor.unsafeGetTensorImpl());
    append_bytes(
        std::array<std::int64_t, 4>{static_cast<int>(tensor.scalar_type()), static_cast<int>(tensor.device().type()),
                                    tensor.device().index(), tensor.dim()},
        text);
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      append_bytes(dim == 0 && tensor.size(0) == rows ? -1 : tensor.size(dim), text);
    }
    return true;
  }
  bool is_known = true;
  text += value.tagKind();
  if (value.isTuple() || value.isList()) {
    for (const c10::IValue& item : items_of(value)) {
      is_known = is_known && append_form(item, rows, seen, text);
    }
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      is_known = is_known && append_form(entry.key(), rows, seen, text) && append_form(entry.value(), rows, seen, text);
    }
  } else if (value.isDouble()) {
    append_bytes(value.toDouble(), text);
  } else if (value.isInt() || value.isBool()) {
    append_bytes(value.toScalar().toLong(), text);
  } else if (value.isString() || value.isDevice()) {
    const std::string own = value.isString() ? value.toStringRef() : value.toDevice().str();
    text += fmt::format("{}:{}", own.size(), own);
  } else {
    is_known = value.isNone();
  }
  text += ';';
  return is_known;
}

std::array<Inputs, 2> trials_of(const Inputs& arguments, const BatchMask& mask) {
  std::array<Inputs, 2> trials;
  for (std::size_t trial = 0; trial < trials.size(); ++trial) {
    std::size_t next = 0;
    trials.at(trial) = map_tensors(arguments, [&](const at::Tensor& tensor) {
      c10::DimVector sizes(tensor.sizes());
      if (mask[next++]) {
        sizes[0] = rows::kTrialRows.at(trial);
      }
      return at::Tensor(at::detail::empty_meta(sizes, tensor.scalar_type()));
    });
  }
  return trials;
}

std::int64_t first_size_in(const std::vector<std::vector<std::int64_t>>& shapes) {
  const auto first = std::ranges::find_if(shapes, [](const auto& sizes) { return !sizes.empty(); });
  return first == shapes.end() ? 1 : first->front();
}

}  // namespace

bool RequestForm::passes_checks(std::int64_t rows) const {
  return std::ranges::all_of(verdict.checks, [&](const rows::RowTest& check) { return check(rows); });
}

RequestForms::RequestForms(const jit::Module& split, const Plan& plan, const std::string& method)
    : split_(split), method_(method), prover_(split, method) {
  for (const Plan::Example& example : plan.examples) {
    if (example.method == method) {
      outlines_.push_back(example.arguments);
      examples_.push_back(shapes_in(example.arguments));
    }
  }
}

std::shared_ptr<const RequestForm> RequestForms::of(const Inputs& arguments, bool may_wait) {
  constexpr std::size_t kRemembered = 1024;
  const std::int64_t rows = rows_of(arguments);
  std::string text;
  for (const c10::IValue& argument : arguments) {
    if (std::vector<const void*> seen; rows == 0 || !append_form(argument, rows, seen, text)) {
      return std::make_shared<RequestForm>(RequestForm{
          .text = "", .verdict = {"it has no rows, or an argument that is no plain tensor, number or container"}});
    }
  }
  // If a tensor only happens to be as long as the batch, the form holds for this number of rows alone.
  const std::string with_rows = fmt::format("{}#{}", text, rows);
  const auto look_up = [&]() -> std::shared_ptr<const RequestForm> {
    const std::scoped_lock lock(mutex_);
    const auto found = known_.contains(with_rows) ? known_.find(with_rows) : known_.find(text);
    return found == known_.end() ? nullptr : found->second;
  };
  std::shared_ptr<const RequestForm> form = look_up();
  std::unique_lock proving(proving_, std::defer_lock);
  if (!form && may_wait) {
    proving.lock();
    form = look_up();
  }
  if (form || !(proving || proving.try_lock())) {
    return form;
  }
  form = std::make_shared<RequestForm>(work_out(text, arguments));
  const BatchMask candidates = as_long_as_the_batch(arguments);
  const bool holds_for_any_rows =
      std::ranges::count(candidates, true) == 1 || (form->is_proved() && form->mask == candidates);
  const std::scoped_lock lock(mutex_);
  if (known_.size() >= kRemembered) {
    known_.clear();
  }
  return known_[holds_for_any_rows ? text : with_rows] = form;
}

RequestForm RequestForms::work_out(std::string text, const Inputs& arguments) const {
  const BatchMask candidates = as_long_as_the_batch(arguments);
  std::vector<BatchMask> choices = choices_among(candidates);
  // A request of one row makes a shared tensor of one row look like the batch. The plan has room for the right choice.
  std::ranges::stable_sort(choices, std::greater{},
                           [&](const BatchMask& choice) { return most_rows(arguments, choice); });
  rows::Verdict on_all;
  for (const BatchMask& choice : choices) {
    rows::Verdict verdict = prover_.prove(trials_of(arguments, choice));
    if (verdict.objection.empty()) {
      return {std::move(text), choice, std::move(verdict), most_rows(arguments, choice)};
    }
    if (choice == candidates) {
      on_all = std::move(verdict);
    }
  }
  return {std::move(text), candidates, std::move(on_all), most_rows(arguments, candidates)};
}

std::int64_t RequestForms::most_rows(const Inputs& arguments, const BatchMask& mask) const {
  std::int64_t most = examples_.empty() ? INT64_MAX : 1;
  for (const Shapes& example : examples_) {
    std::int64_t rows = INT64_MAX;
    std::size_t next = 0;
    map_tensors(arguments, [&](const at::Tensor& tensor) {
      const std::size_t at = next++;
      const bool is_within = at < example.size() && std::ssize(example[at]) == tensor.dim() &&
                             std::equal(example[at].begin() + (mask[at] ? 1 : 0), example[at].end(),
                                        tensor.sizes().begin() + (mask[at] ? 1 : 0), std::greater_equal());
      rows = std::min(rows, !is_within ? 1 : mask[at] ? example[at].front() : rows);
      return tensor;
    });
    most = std::max(most, rows);
  }
  return most;
}

std::string RequestForms::objection_to_the_example() {
  if (outlines_.empty() || !is_complete(outlines_.front())) {
    return "";
  }
  Inputs arguments = bind_example(split_, method_, stand_in_example(outlines_.front()));
  arguments.erase(arguments.begin());
  return of(arguments)->verdict.objection;
}

std::optional<std::int64_t> RequestForms::planned_rows() const {
  return examples_.empty() ? std::nullopt : std::optional(std::ranges::max(c10::fmap(examples_, first_size_in)));
}

std::string kind_of_request(const RequestForm& form, const Inputs& arguments) {
  constexpr std::size_t kMostToCompare = 1 << 20;
  std::string kind = form.text;
  for (const bool is_batch : form.mask) {
    kind += is_batch ? 'B' : 'S';
  }
  kind += c10::InferenceMode::is_enabled() ? 'I' : '-';
  for (const c10::DeviceType type : {c10::kCPU, c10::kCUDA, c10::kPrivateUse1}) {
    append_bytes(
        at::autocast::is_autocast_enabled(type) ? at::autocast::get_autocast_dtype(type) : c10::ScalarType::Undefined,
        kind);
  }
  if (std::ranges::all_of(form.mask, std::identity())) {
    return kind;
  }
  std::size_t next = 0;
  map_tensors(arguments, [&](const at::Tensor& tensor) {
    if (form.mask[next++]) {
      return tensor;
    }
    // The form does not tell a shared tensor's first size if that happens to be the number of rows.
    kind += fmt::format("[{}]", fmt::join(tensor.sizes(), ","));
    if (tensor.is_cpu() && tensor.nbytes() <= kMostToCompare) {
      const at::Tensor dense = tensor.resolve_conj().resolve_neg().contiguous();
      kind.append(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
    } else {  // A large tensor, or one on a device, is equal only to itself.
      append_bytes(reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl()), kind);
    }
    return tensor;
  });
  return kind;
}

}  // namespace cleave
