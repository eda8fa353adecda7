#pragma once

#include <cstddef>
#include <vector>

namespace cleave {

/// A sum for each interval [first, last] of a sequence, built by 2D prefix sums in O(calls of `add` + length^2).
class IntervalSums {
 public:
  explicit IntervalSums(std::size_t length) : width_(length + 1), cells_(width_ * width_) {}

  /// Adds to every interval whose first is in [first_from, first_to) and whose last is in [last_from, last_to).
  void add(std::size_t first_from, std::size_t first_to, std::size_t last_from, std::size_t last_to, double amount) {
    if (first_from < first_to && last_from < last_to) {
      cell(first_from, last_from) += amount;
      cell(first_from, last_to) -= amount;
      cell(first_to, last_from) -= amount;
      cell(first_to, last_to) += amount;
    }
  }

  /// Call it once, between the last `add` and the first read.
  void finish() {
    for (std::size_t first = 0; first < width_; ++first) {
      double row = 0;
      for (std::size_t last = 0; last < width_; ++last) {
        row += cell(first, last);
        cell(first, last) = row + (first == 0 ? 0 : cell(first - 1, last));
      }
    }
  }

  double operator()(std::size_t first, std::size_t last) const { return cells_[(first * width_) + last]; }

 private:
  double& cell(std::size_t first, std::size_t last) { return cells_[(first * width_) + last]; }

  std::size_t width_;
  std::vector<double> cells_;
};

}  // namespace cleave
