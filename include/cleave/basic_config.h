#pragma once

#include <cleave/device.h>
#include <cleave/profile.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace cleave {

/// The keys of a `Config`; docs/reference.md describes each. Only the examples in `methods` need LibTorch, so their
/// type is a parameter, and the planner can read all the other keys without it.
template <class Methods>
struct BasicConfig {
  std::vector<Device> devices{};
  std::string strategy = "auto";
  std::string objective = "latency";
  /// Methods to split over one placement of the weights. Empty: `forward` alone. List one again for each further
  /// example that the plan must fit.
  Methods methods{};
  /// Lets random operators run on any device, where they draw from that device's generator.
  bool move_random_ops = false;
  /// Puts a module path or a node on a device, given by its name.
  std::map<std::string, std::string> pin{};
  /// Module paths, each of which stays on one device.
  std::vector<std::string> keep_together{};
  /// Fails, with the list of them, if any operators are supported only by the last device.
  bool require_full_support = false;
  std::string stage_prefix = "stage_";
  /// Plans and runs each layer on the host, and each chain of small operators, as one node. The split then loads only
  /// with Cleave's library.
  bool fuse = false;
  /// With `fuse`: only chains and norm patterns, which round as the original does. No weight is packed.
  bool fuse_exact = false;
  /// The requests of a pipeline that the devices must have room for at once.
  std::int64_t in_flight = 1;
  /// Plans again with more memory and with more operators, and lists in the plan what helped.
  bool advise = false;
  /// For a node or a module path: the most elements that its `nonzero`, mask, `unique` or NMS selects, or the largest
  /// number that its `item` gives. Without one, the plan has room for every element to be selected.
  std::map<std::string, std::int64_t> bounds{};

  // For a model that hands its state back, as a decoder does its keys and values. docs/cache.md describes them.
  /// Arguments that stay on their devices between calls, each with the position of its successor in the result.
  std::map<std::string, std::int64_t> cache{};
  /// The caller gives up the cache that it passes, so that the plan needs no room for both the old and the new.
  bool donate = false;
  /// How often each method runs, relative to the others. The default is 1.
  std::map<std::string, double> frequency{};

  // As accelerate has them: a device is "cpu", an accelerator's number, or a device's name. See docs/editing.md.
  std::map<std::string, std::string> device_map{};
  std::map<std::string, std::int64_t> max_memory{};

  // For the strategy `capability`. docs/support.md describes them.
  bool allows_single_node_partition = false;
  std::vector<std::string> non_compute_ops{};
  std::vector<std::string> allowed_single_node_partition_ops{};
  bool remove_bookend_non_compute_ops = false;
  std::int64_t min_block_size = 1;

  /// For the registered pass: a module that cannot be split throws, where it would otherwise warn and run whole.
  bool strict = false;
  /// For the registered pass: each plan is printed on standard error.
  bool verbose = false;

  // Costs, and torch.fx's strategies. docs/placement.md describes them.
  std::optional<Profile> profile{};
  std::vector<Link> links{};
  std::string memory_model = "peak";
  std::string time_model = "stages";
  /// For `auto`: no device but the overflow runs a second stage.
  bool one_stage_each = false;
  /// What happens to weights that the devices have no room for: "stream" copies them to a device on each call,
  /// "compute" runs their operators on the host, and "auto" chooses by cost. docs/streaming.md describes it.
  std::string overflow = "auto";
  /// Whether operators that are too large are cut into shards and chunks: "auto", "any", which also splits sums, or
  /// "off". docs/shards.md describes it.
  std::string shard = "auto";
  /// Copies the stages to idle devices that are large enough.
  bool saturate_host = false;
  /// For `aot_based`: the partition of each node or module path.
  std::map<std::string, std::int64_t> node_to_partition{};
  /// For `aot_based`: each partition's devices, as places in `devices`. It runs on the first; the others get copies.
  std::map<std::int64_t, std::vector<std::int64_t>> partition_to_devices{};
};

}  // namespace cleave
