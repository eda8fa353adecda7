#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "support/ids.h"

namespace cleave {

/// A list for each id, all in one allocation.
template <class Id, class T>
class Rows {
 public:
  Rows() = default;

  /// `emit(add)` calls `add(id, item)` for every item. It is called twice, and must say the same each time.
  template <class Emit>
  Rows(std::size_t count, const Emit& emit) : starts_(count + 2, 0) {
    emit([&](Id id, const T& /*item*/) { ++starts_[index(id) + 2]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    items_.resize(starts_.back());
    emit([&](Id id, const T& item) { items_[starts_[index(id) + 1]++] = item; });
    starts_.pop_back();
  }

  void add_row(std::span<const T> row) {
    items_.insert(items_.end(), row.begin(), row.end());
    starts_.push_back(static_cast<std::uint32_t>(items_.size()));
  }

  /// Sorts each row, and drops what it repeats.
  void sort_unique() {
    std::uint32_t kept = 0;
    for (std::size_t row = 0; row + 1 < starts_.size(); ++row) {
      const auto first = items_.begin() + starts_[row];
      std::sort(first, items_.begin() + starts_[row + 1]);
      const auto last = std::unique(first, items_.begin() + starts_[row + 1]);
      starts_[row] = kept;
      for (auto item = first; item != last; ++item) {
        items_[kept++] = *item;
      }
    }
    starts_.back() = kept;
    items_.resize(kept);
  }

  std::span<const T> operator[](Id id) const {
    return {items_.data() + starts_[index(id)], items_.data() + starts_[index(id) + 1]};
  }
  [[nodiscard]] std::size_t size() const { return starts_.size() - 1; }
  [[nodiscard]] std::size_t total() const { return items_.size(); }
  [[nodiscard]] IdRange<Id> ids() const { return {Id{}, static_cast<Id>(size())}; }

 private:
  std::vector<std::uint32_t> starts_{0};
  std::vector<T> items_;
};

}  // namespace cleave
