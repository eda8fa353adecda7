#include "partition/search/random_moves.h"

#include <algorithm>
#include <array>

#include "partition/search/search.h"

namespace cleave {
namespace {

constexpr std::size_t kPartnerTries = 12;

}  // namespace

RandomMoves::RandomMoves(const Problem& problem, Labelling& labelling, const RelabelOptions& options)
    : problem_(problem),
      labelling_(labelling),
      order_(labelling.order()),
      units_(options.units),
      across_(bytes_across(problem, order_)),
      borders_(order_.size()),
      random_(options.seed) {
  for (const std::vector<DeviceId>& kind : device_kinds(problem, problem.capacities())) {
    devices_.insert(devices_.end(), kind.begin(), kind.end());
  }
  for (std::size_t at = 0; at < order_.size(); ++at) {
    borders_.add(order_[at]);
    if (problem.nodes[order_[at]].load.size > 0) {
      layers_.push_back(at);
    }
  }
}

bool RandomMoves::make() {
  if (below(order_.size()) < 2) {  // This visits every node, so make it rarely on a large graph.
    return below(2) == 0 ? exchange_devices() : evict_hungriest();
  }
  const Move first = pick();
  if (first.nodes.empty()) {
    return false;
  }
  const DeviceId from = labelling_.device(first.nodes.front());
  Move back;
  for (std::size_t tries = below(2) * kPartnerTries; tries > 0 && back.nodes.empty(); --tries) {
    const Move other = pick();
    if (!other.nodes.empty() && labelling_.device(other.nodes.front()) == first.to && from != first.to) {
      back = {other.nodes, other.shifts || below(4) == 0 ? other.to : from};
    }
  }
  const bool has_moved = labelling_.move(first.nodes, first.to);
  return has_moved && (back.nodes.empty() || labelling_.move(back.nodes, back.to));
}

void RandomMoves::note_borders() {
  for (const auto& [node, former] : labelling_.moved()) {
    borders_.add(node);
    borders_.add(order_[std::min(labelling_.position(node) + 1, order_.size() - 1)]);
  }
}

/// The position from which the fewest bytes are read across, among a few from `first` on.
std::size_t RandomMoves::cheap_cut(std::size_t first) {
  first = std::min(first, order_.size());
  const auto start = across_.begin() + static_cast<std::ptrdiff_t>(first);
  const std::size_t count = std::min(std::size_t{1} << below(6), order_.size() + 1 - first);
  return std::min_element(start, start + static_cast<std::ptrdiff_t>(count)) - across_.begin();
}

RandomMoves::Move RandomMoves::pick() {
  const std::size_t choice = below(10);
  if (choice < 4) {
    return shift_border();
  }
  std::span<const NodeId> nodes;
  if (choice < 6 && !units_.empty()) {
    nodes = units_[below(units_.size())];
  } else if (choice < 8 && !layers_.empty()) {  // A node with weights, and perhaps what follows it up to the next.
    const std::size_t layer = below(layers_.size());
    const std::size_t next = layer + 1 < layers_.size() ? layers_[layer + 1] : order_.size();
    nodes = stretch(layers_[layer], below(2) == 0 ? next : layers_[layer] + 1);
  } else {
    const std::size_t first = cheap_cut(below(order_.size()));
    nodes = stretch(first, cheap_cut(first + any_length()));
  }
  if (!nodes.empty() && below(4) == 0) {
    const std::size_t beside =
        below(2) == 0 ? labelling_.position(nodes.front()) - 1 : labelling_.position(nodes.back()) + 1;
    return {nodes, beside < order_.size() ? labelling_.device_at(beside) : any_device()};
  }
  return {nodes, any_device()};
}

/// Gives the stretch on one side of a border to the device on its other side, or now and then to any device.
RandomMoves::Move RandomMoves::shift_border() {
  while (!borders_.items().empty()) {
    const std::size_t item = below(borders_.items().size());
    const std::size_t at = labelling_.position(borders_.items()[item]);
    if (at == 0 || labelling_.device_at(at) == labelling_.device_at(at - 1)) {
      borders_.remove_at(item);
      continue;
    }
    const bool forwards = below(2) == 0;
    const std::size_t length = any_length();
    std::size_t first = at;
    std::size_t past = at;
    const std::size_t cut = cheap_cut(forwards ? at + length : at - std::min(at, length));
    while (past < cut && labelling_.device_at(past) == labelling_.device_at(at)) {
      ++past;
    }
    while (first > cut && labelling_.device_at(first - 1) == labelling_.device_at(at - 1)) {
      --first;
    }
    const DeviceId other = labelling_.device_at(past > at ? at - 1 : at);
    return {stretch(first, past), below(6) == 0 ? any_device() : other, true};
  }
  return {};
}

bool RandomMoves::exchange_devices() {
  const std::array<DeviceId, 2> pair{any_device(), any_device()};
  const std::size_t first = below(2) == 0 ? 0 : cheap_cut(below(order_.size()));
  std::array<std::vector<NodeId>, 2> members;
  for (const NodeId node : stretch(first, order_.size())) {
    if (const DeviceId own = labelling_.device(node); own == pair[0] || own == pair[1]) {
      members[own == pair[0] ? 0 : 1].push_back(node);
    }
  }
  const bool has_moved = labelling_.move(members[0], pair[1]);
  return labelling_.move(members[1], pair[0]) || has_moved;
}

/// Moves away all of a device's nodes that need much working memory. Only the last of them would free any.
bool RandomMoves::evict_hungriest() {
  const DeviceId from = any_device();
  Bytes most = 0;
  for (const NodeId node : order_) {
    most = std::max(most, labelling_.device(node) == from ? problem_.nodes[node].load.working : 0);
  }
  const auto limit = static_cast<Bytes>(static_cast<double>(most) * (1 - (0.7 * chance())));
  std::vector<NodeId> hungry;
  std::ranges::copy_if(order_, std::back_inserter(hungry), [&](NodeId node) {
    return labelling_.device(node) == from && problem_.nodes[node].load.working > limit;
  });
  return labelling_.move(hungry, any_device());
}

}  // namespace cleave
