#include <algorithm>
#include <array>
#include <queue>
#include <ranges>

#include "cost/bounds/min_cut.h"
#include "cost/bounds/two_sides.h"
#include "support/interrupt.h"

namespace cleave {
namespace {

constexpr int kMostBytePrices = 12;
constexpr double kCutTolerance = 0.002;

class TwoSidedSearch {
 public:
  explicit TwoSidedSearch(const TwoSides& sides) : sides_(sides) {}

  TwoSidedCut run(Seconds known, std::size_t budget) {
    explore({});
    while (!open_.empty() && steps_ < budget && open_.top().bound < std::min(known, best_.time) * (1 - kCutTolerance)) {
      check_interrupt();
      const Branch branch = open_.top();
      open_.pop();
      for (const Restraints& part : branch.parts) {
        explore(part, branch.bound, branch.price);
      }
    }
    TwoSidedCut result{std::min(settled_, open_.empty() ? kForever : open_.top().bound)};
    for (std::size_t at = 0; best_.time < kForever && at < sides_.item_of.size(); ++at) {
      result.kept.add(best_.kept[sides_.item_of[static_cast<NodeId>(at)]]);
    }
    return result;
  }

 private:
  /// What a branch has decided: the sides of some items, and a range for the most working memory among those kept.
  struct Restraints {
    std::vector<std::pair<std::size_t, bool>> kept{};
    Bytes least_working = 0;
    Bytes most_working = kUnlimited;
  };
  struct Branch {
    Seconds bound;
    double price;
    std::array<Restraints, 2> parts;
    bool operator<(const Branch& other) const { return bound > other.bound; }
  };
  struct Choice {
    Seconds time = kForever;
    Load load{};
    std::vector<bool> kept{};
  };

  /// Bounds a branch by the best price, where the tangents of the concave Lagrangian meet, and queues its two parts.
  void explore(Restraints restraints, Seconds bound = 0, double price = 0) {
    restrain(restraints);
    const Bytes room = std::min(sides_.room - restraints.least_working, sides_.most_size);
    Choice large;  // The latest choices that pass the room, and that do not.
    Choice small;
    const auto line = [&](const Choice& choice) {
      return choice.time + (price * static_cast<double>(choice.load.size - room));
    };
    for (int round = 0; round < kMostBytePrices; ++round) {
      Choice choice = cut_at(price);
      if (choice.time == kForever) {
        return;
      }
      const bool is_new = large.kept.empty() || small.kept.empty() || line(choice) < line(small) * (1 - 1e-4);
      bound = price < kLongestTime ? std::max(bound, line(choice)) : bound;
      if (choice.load.total() <= sides_.room && choice.load.size <= sides_.most_size && choice.time < best_.time) {
        best_ = choice;
      }
      if (choice.load.size > room && price >= kLongestTime) {
        return;
      }
      (choice.load.size > room ? large : small) = std::move(choice);
      if (!is_new || (large.kept.empty() && price == 0)) {
        break;
      }
      price = small.kept.empty()   ? kLongestTime
              : large.kept.empty() ? 0
                                   : (small.time - large.time) / static_cast<double>(large.load.size - small.load.size);
      price = std::max(price, 0.0);
    }
    divide(restraints, large.kept.empty() ? small : large, small, {bound, price, {restraints, restraints}});
  }

  /// Sets `items_` to the items with these restraints, and raises the least working memory to what they imply.
  void restrain(Restraints& restraints) {
    items_ = sides_.items;
    most_working_ = restraints.most_working;
    for (const auto& [item, is_kept] : restraints.kept) {
      (is_kept ? items_[item].elsewhere : items_[item].kept) = kForever;
    }
    for (TwoSides::Item& item : items_) {
      if (item.load.working > restraints.most_working) {
        item.kept = kForever;
      }
      if (item.elsewhere == kForever) {
        restraints.least_working = std::max(restraints.least_working, item.load.working);
      }
    }
    for (const TwoSides::WeightCopy& copy : sides_.copies) {
      if (items_[copy.maker].kept == kForever && items_[copy.reader].elsewhere == kForever) {
        restraints.least_working = std::max(restraints.least_working, copy.working);
      }
    }
    // An item that does not fit beside that much working memory is on a second device, which needs its own.
    Load* apart = nullptr;
    for (TwoSides::Item& item : items_) {
      if (item.kept < kForever && item.load.size > sides_.largest_room - restraints.least_working &&
          (apart == nullptr || item.load.working > apart->working)) {
        apart = &item.load;
      }
    }
    if (apart != nullptr) {
      apart->size += apart->working;
    }
  }

  /// Branches on whatever hides the most bytes: an item that only the large choice keeps, working memory, or a copy.
  void divide(const Restraints& restraints, const Choice& large, const Choice& small, Branch branch) {
    Bytes most = 0;
    const auto consider = [&](Bytes bytes, std::size_t item, Bytes working) {
      if (bytes > most) {
        most = bytes;
        branch.parts = {restraints, restraints};
        if (working > 0) {
          branch.parts[0].most_working = working - 1;
          branch.parts[1].least_working = working;
        } else {
          branch.parts[0].kept.emplace_back(item, false);
          branch.parts[1].kept.emplace_back(item, true);
        }
      }
    };
    for (std::size_t item = 0; item < items_.size(); ++item) {
      if (large.kept[item]) {
        consider(small.kept[item] ? 0 : items_[item].load.size, item, 0);
        consider(items_[item].load.working - restraints.least_working, item, items_[item].load.working);
      }
    }
    for (const TwoSides::WeightCopy& copy : sides_.copies) {
      const auto needs = [&](const Choice& choice) { return choice.kept[copy.reader] && !choice.kept[copy.maker]; };
      if (needs(large) || needs(small)) {
        consider(copy.working - restraints.least_working, copy.reader, copy.working);
      }
    }
    if (most > 0) {
      open_.push(std::move(branch));
    } else {
      settled_ = std::min(settled_, branch.bound);
    }
  }

  /// The cheapest choice if each byte that is kept has this price. At the highest price, only bytes count.
  Choice cut_at(double price) {
    network_.clear();
    std::vector<MinCut::Vertex> vertices;  // The source's side is kept.
    for (const TwoSides::Item& item : items_) {
      if (item.kept == kForever && item.elsewhere == kForever) {
        return {};
      }
      const Seconds gain = item.elsewhere - item.kept - (price * static_cast<double>(item.load.size));
      if (item.elsewhere == kForever) {
        vertices.push_back(MinCut::kSource);
      } else if (item.kept == kForever || (price >= kLongestTime && item.load.size > 0)) {
        vertices.push_back(MinCut::kSink);
      } else {
        vertices.push_back(network_.add_vertex());
        network_.add_edge(MinCut::kSource, vertices.back(), gain);
        network_.add_edge(vertices.back(), MinCut::kSink, -gain);
      }
    }
    for (const TwoSides::Crossing& crossing : sides_.crossings) {
      network_.add_tensor(vertices[crossing.maker],
                          crossing.readers | std::views::transform([&](std::size_t item) { return vertices[item]; }),
                          crossing.enters, crossing.leaves);
    }
    for (const TwoSides::WeightCopy& copy : sides_.copies) {
      if (copy.working > most_working_) {
        network_.add_edge(vertices[copy.reader], vertices[copy.maker], kForever);
      }
    }
    steps_ += 10 * (items_.size() + sides_.crossings.size());
    if (network_.solve(steps_) == kForever) {
      return {};
    }
    std::vector<bool> kept;
    kept.reserve(vertices.size());
    for (const MinCut::Vertex vertex : vertices) {
      kept.push_back(network_.is_with_source(vertex));
    }
    return measure(std::move(kept));
  }

  [[nodiscard]] Choice measure(std::vector<bool> kept) const {
    Choice choice{0};
    for (std::size_t at = 0; at < items_.size(); ++at) {
      choice.time += kept[at] ? items_[at].kept : items_[at].elsewhere;
      choice.load.add(kept[at] ? items_[at].load : Load());
    }
    for (const TwoSides::Crossing& crossing : sides_.crossings) {
      if (std::ranges::any_of(crossing.readers, [&](std::size_t item) { return kept[item] != kept[crossing.maker]; })) {
        choice.time += kept[crossing.maker] ? crossing.leaves : crossing.enters;
      }
    }
    for (const TwoSides::WeightCopy& copy : sides_.copies) {
      choice.load.add({0, kept[copy.reader] && !kept[copy.maker] ? copy.working : 0});
    }
    choice.kept = std::move(kept);
    return choice;
  }

  const TwoSides& sides_;
  std::vector<TwoSides::Item> items_;
  Bytes most_working_ = kUnlimited;
  MinCut network_;
  std::priority_queue<Branch> open_;
  Seconds settled_ = kForever;  ///< The least bound among the branches that have no parts.
  Choice best_;
  std::size_t steps_ = 0;
};

}  // namespace

TwoSidedCut cut_in_two(const TwoSides& sides, Seconds known, std::size_t steps) {
  return TwoSidedSearch(sides).run(known, steps);
}

}  // namespace cleave
