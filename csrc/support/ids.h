#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace cleave {

using Bytes = std::int64_t;
using Seconds = double;

enum class TaskId : std::uint32_t {};
enum class ValueId : std::uint32_t {};
enum class WeightId : std::uint32_t {};
enum class DeviceId : std::uint32_t {};

inline constexpr std::size_t kMostDevices = 128;
using DeviceSet = std::bitset<kMostDevices>;

/// The id that stands for nothing.
template <class Id>
[[gnu::visibility("hidden")]] inline constexpr Id kNone = static_cast<Id>(UINT32_MAX);

template <class Id>
constexpr std::size_t index(Id id) {
  return static_cast<std::size_t>(id);
}

/// The ids from `first` up to, and without, `last`.
template <class Id>
class IdRange {
 public:
  struct Iterator {
    using value_type = Id;                   // NOLINT(readability-identifier-naming): the standard's name.
    using difference_type = std::ptrdiff_t;  // NOLINT(readability-identifier-naming): likewise.

    std::size_t at = 0;
    Id operator*() const { return static_cast<Id>(at); }
    Iterator& operator++() {
      ++at;
      return *this;
    }
    Iterator operator++(int) { return {at++}; }
    bool operator==(const Iterator&) const = default;
  };

  IdRange(Id first, Id last) : first_(first), last_(last) {}
  [[nodiscard]] Iterator begin() const { return {index(first_)}; }
  [[nodiscard]] Iterator end() const { return {index(last_)}; }

 private:
  Id first_;
  Id last_;
};

/// A vector that only its own kind of id can index.
template <class Id, class T>
class IdVector {
 public:
  IdVector() = default;
  explicit IdVector(std::size_t size, const T& value = T()) : items_(size, value) {}

  Id add(T item) {
    items_.push_back(std::move(item));
    return static_cast<Id>(items_.size() - 1);
  }

  void remove_last() { items_.pop_back(); }
  void reserve(std::size_t size) { items_.reserve(size); }

  decltype(auto) operator[](Id id) { return items_[index(id)]; }
  decltype(auto) operator[](Id id) const { return items_[index(id)]; }
  [[nodiscard]] std::size_t size() const { return items_.size(); }
  [[nodiscard]] Id next_id() const { return static_cast<Id>(items_.size()); }
  [[nodiscard]] IdRange<Id> ids() const { return {Id{}, next_id()}; }
  [[nodiscard]] auto begin() const { return items_.begin(); }
  [[nodiscard]] auto end() const { return items_.end(); }
  auto begin() { return items_.begin(); }
  auto end() { return items_.end(); }
  bool operator==(const IdVector&) const = default;

 private:
  std::vector<T> items_;
};

}  // namespace cleave
