#pragma once

#include <cleave/plan.h>

#include <unordered_map>

#include "runtime/executor/batches.h"
#include "transform/pipeline/rows/proof.h"

namespace cleave {

/// A request's *form* is all of it but its tensors' elements and its number of rows.
struct RequestForm {
  std::string text;
  BatchMask mask{};  ///< Which tensors are the batch. Without a proof, all that have as many rows as the first.
  rows::Verdict verdict{};
  std::int64_t most_rows = 1;  ///< That the plan holds.

  [[nodiscard]] bool is_proved() const { return verdict.objection.empty(); }
  [[nodiscard]] bool passes_checks(std::int64_t rows) const;
};

/// Works out the forms of one method's requests, and remembers the latest. Thread-safe.
class RequestForms {
 public:
  RequestForms(const jit::Module& split, const Plan& plan, const std::string& method);

  /// Without `may_wait`, returns null for a new form while another thread works one out.
  std::shared_ptr<const RequestForm> of(const Inputs& arguments, bool may_wait = true);

  /// Why the plan's first example has no proof. Empty if it has one, or if the plan does not record all its values.
  [[nodiscard]] std::string objection_to_the_example();

  /// The most rows in any of the plan's examples. Nothing if it records none.
  [[nodiscard]] std::optional<std::int64_t> planned_rows() const;

 private:
  using Shapes = std::vector<std::vector<std::int64_t>>;

  [[nodiscard]] RequestForm work_out(std::string text, const Inputs& arguments) const;
  [[nodiscard]] std::int64_t most_rows(const Inputs& arguments, const BatchMask& mask) const;

  jit::Module split_;
  std::string method_;
  rows::Prover prover_;
  std::vector<std::string> outlines_;
  std::vector<Shapes> examples_;
  std::mutex proving_;  ///< One proof runs at a time, as its nodes look their operators up on first use.
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const RequestForm>> known_;
};

/// A text that is equal for requests that may be joined: they have one form, equal shared tensors, and are submitted in
/// the same modes, such as autocast.
std::string kind_of_request(const RequestForm& form, const Inputs& arguments);

}  // namespace cleave
