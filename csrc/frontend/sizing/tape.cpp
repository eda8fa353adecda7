#include "frontend/sizing/tape.h"

#include <algorithm>
#include <map>

#include "ir/values.h"

namespace cleave {

void Tape::note_operator(const torch::jit::Stack& inputs, const torch::jit::Stack& results, const Observation& seen,
                         Bytes fresh) {
  Entry entry{recorder_.step().task, {}, {}};
  bool needs_gradient = false;
  const auto watch = [&](const at::Tensor& tensor) {
    if (is_plain(tensor) && !recorder_.is_weight(tensor)) {
      entry.storages.push_back(tensor.storage().getWeakStorageImpl());
    }
  };
  for_each_tensor(c10::ivalue::Tuple::create(inputs), watch);
  for_each_tensor(c10::ivalue::Tuple::create(results), [&](const at::Tensor& tensor) {
    watch(tensor);
    needs_gradient = needs_gradient || tensor.requires_grad() || tensor.is_meta();
    entry.bytes += dense_bytes(tensor);
  });
  if (!needs_gradient) {
    return;
  }
  if (const Bytes hidden = live_bytes(seen.allocations) - fresh; hidden > 0) {  // Such as a norm's statistics.
    recorder_.make_hidden(hidden);
  }
  entry.saved = recorder_.step().makes;
  for (const Use& use : recorder_.step().uses) {
    entry.saved.push_back(use.value);
  }
  entries_.push_back(std::move(entry));
}

void Tape::note_backward(const Observation* seen, Bytes left_before) {
  const TaskId own = recorder_.step().task;
  std::map<TaskId, Bytes> largest;
  Bytes all = 0;
  for (const Entry& entry : entries_) {
    largest[entry.task] = std::max(largest[entry.task], entry.bytes);
    all += entry.bytes;
  }
  const Bytes held = left_before + (seen == nullptr ? all : seen->most_allocated);
  for (const auto& [task, bytes] : largest) {
    // A gradient that comes from another device is a copy, which is then added to the one that is there.
    recorder_.begin(task).workspace = held + (2 * bytes);
  }
  recorder_.begin(own);
  hold_saved();
  if (seen == nullptr) {
    guessed_ += all;
  } else {
    left_over_.insert(left_over_.end(), seen->allocations.begin(), seen->allocations.end());
    std::erase_if(entries_, [](const Entry& entry) {
      return std::ranges::all_of(entry.storages, [](const auto& storage) { return storage.expired(); });
    });
  }
}

void Tape::restore(Checkpoint checkpoint) {
  entries_.resize(checkpoint.entries);
  guessed_ = checkpoint.guessed;
}

void Tape::hold_saved() {
  for (const Entry& entry : entries_) {
    for (const ValueId value : entry.saved) {
      recorder_.use(value, Use::Kind::kLinger);
    }
  }
}

Bytes Tape::left_over() {
  std::erase_if(left_over_, [](const auto& allocation) { return allocation.first.expired(); });
  return live_bytes(left_over_) + guessed_;
}

}  // namespace cleave
