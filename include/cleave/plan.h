#pragma once

#include <cleave/device.h>
#include <cleave/error.h>

#include <cstdint>
#include <iosfwd>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace cleave {

/// Operators that run as one kernel.
struct FusedGroup {
  std::string name;                ///< Of the one node that takes their place.
  std::vector<std::string> nodes;  ///< As named in the original.
  std::int64_t bytes_saved = 0;    ///< The reads and writes of inner values that one call on the example does without.
  bool operator==(const FusedGroup&) const = default;
};

/// Where each node of a model runs, and what that costs. Sizes are bytes and times are seconds.
/// docs/plan.md describes every field.
struct CLEAVE_API Plan {
  struct Objective {
    std::string name;
    double value = 0;
    double lower_bound = 0;
    bool operator==(const Objective&) const = default;
  };

  struct Sizing {
    std::string method;              ///< "shapes", "upper_bound" or "example_run".
    std::vector<std::string> nodes;  ///< The nodes that made shapes alone too little.
    std::int64_t calls = 0;          ///< If the module's state grows with every call: how many calls the plan holds.
    bool operator==(const Sizing&) const = default;
  };

  struct Device {
    std::string name;
    std::string device;
    std::optional<std::int64_t> memory;
    std::int64_t reserve = 0;
    std::int64_t weight_bytes = 0;
    std::int64_t workspace_bytes = 0;  ///< The part of the peak that is operators' temporaries.
    std::int64_t branch_bytes = 0;     ///< The part that is for branches the example did not take.
    std::int64_t peak_bytes = 0;
    std::int64_t waiting_bytes = 0;  ///< What each request in flight after the first adds to the peak.
    std::vector<std::int64_t> cores{};
    std::int64_t rank = 0;
    std::optional<double> flops{};
    std::optional<double> bandwidth{};
    std::optional<bool> asynchronous{};
    std::int64_t cache_bytes = 0;    ///< The part of the peak that is the cache, for all the requests in flight.
    std::int64_t segment_bytes = 0;  ///< The part that is unused room in the segments of CUDA's allocator.
    std::optional<bool> like_cuda{};
    std::optional<bool> segments{};
    std::int64_t streamed_bytes = 0;  ///< The most that it fetches in one call.
    std::int64_t file_bytes = 0;      ///< For the host: the weights that stay in the model's file.
    bool operator==(const Device&) const = default;
  };

  struct Stage {
    std::string name;
    std::string device;
    std::vector<int> logical_device_ids;  ///< Places in `devices`: its own, then those that hold a copy of it.
    std::int64_t size_bytes = 0;
    std::vector<std::string> nodes;
    std::vector<std::string> inputs{};   ///< The nodes elsewhere whose tensors it reads.
    std::vector<std::string> outputs{};  ///< Its nodes whose tensors are read elsewhere.
    std::vector<std::string> after{};    ///< The stages that make its inputs.
    double start = 0;
    double time = 0;  ///< Of its nodes, their waits, the transfers that it receives, and the results for the caller.
    bool operator==(const Stage&) const = default;
  };

  /// A node that runs on a device.
  struct Node {
    std::string name;
    double time = 0;
    std::int64_t weight_bytes = 0;  ///< Of the weights that it is the first to use.
    std::int64_t output_bytes = 0;
    std::int64_t memory_bytes = 0;  ///< The most that its device holds while it runs.
    std::vector<std::string> unsupported_on{};
    std::map<std::string, double> measured{};  ///< Its time on each device that has a profile or times.
    std::optional<std::int64_t> bound{};       ///< If its count depends on data: the most that the plan has room for.
    double wait = 0;                           ///< For the weights that it fetches, before it starts.
    bool operator==(const Node&) const = default;
  };

  /// An `If` or `Loop` node, with the nodes of each of its blocks. Those may be regions in turn.
  struct Region {
    std::string node;
    std::vector<std::vector<std::string>> blocks;
    bool operator==(const Region&) const = default;
  };

  struct Transfer {
    std::string value;
    std::string from;  ///< A stage, "input" or "weights".
    std::string to;    ///< A stage or "output".
    std::int64_t bytes = 0;
    double time = 0;
    bool early = false;  ///< It is sent as soon as it is made, and not when it is first needed.
    bool operator==(const Transfer&) const = default;
  };

  /// The copies of offloaded weights that one node is the first to read.
  struct Fetch {
    std::string node;
    std::string starts_before;  ///< The node itself, or an earlier one.
    std::int64_t bytes = 0;
    double time = 0;  ///< On the link.
    bool operator==(const Fetch&) const = default;
  };

  /// A tensor that stays on its device between calls.
  struct CacheTensor {
    std::string name;
    std::string device;
    std::int64_t bytes = 0;
    bool operator==(const CacheTensor&) const = default;
  };

  /// Nodes that are where they are for one reason.
  struct Reason {
    std::string why;
    std::vector<std::string> nodes;
    bool operator==(const Reason&) const = default;
  };

  /// What the plan was sized on: the shapes and dtypes of tensors, and the other arguments' values.
  struct Example {
    std::string method;
    std::string arguments;  ///< As JSON.
    bool operator==(const Example&) const = default;
  };

  /// The objective's `value` for a plan with `more_bytes` on `device`, or else with `op` supported everywhere.
  struct Advice {
    std::string device{};
    std::int64_t more_bytes = 0;
    std::string op{};
    double value = 0;
    bool operator==(const Advice&) const = default;
  };

  /// A weight that is stored in several shards. Each operator that reads it runs once for each of them.
  struct Sharding {
    struct Reader {
      std::string node;
      std::string rule;   ///< What is cut, such as "row" or "output feature".
      std::string exact;  ///< "same bits", "same sums" or "split sums".
      bool operator==(const Reader&) const = default;
    };
    std::string weight;
    std::int64_t dim = 0;
    std::int64_t pieces = 0;
    std::vector<Reader> readers{};
    bool operator==(const Sharding&) const = default;
  };

  /// A run of nodes that goes through one dimension piece by piece.
  struct Chunking {
    /// `dims` has a word for each tensor that the node takes and makes, with a letter for each dimension, and an `x`
    /// for the one that is cut: ".x.,..,.->.x." is a linear layer, cut by tokens. For a branch on settings it
    /// has a 1 or a 0 for each condition.
    struct Member {
      std::string node;
      std::string dims;
      bool operator==(const Member&) const = default;
    };
    std::string rule;
    std::string exact;
    std::int64_t pieces = 0;  ///< For the example.
    std::int64_t length = 0;  ///< The most rows in a piece. Zero: there are always `pieces`, each with its own nodes.
    bool on_caller = false;   ///< Arguments are cut, and results put together, on the caller's device.
    std::vector<Member> nodes{};
    bool operator==(const Chunking&) const = default;
  };

  /// How operators that were too large have been rewritten, in this order.
  struct Cuts {
    std::vector<std::string> decomposed{};  ///< Nodes that are replaced by the simpler operators that they stand for.
    std::vector<Sharding> shards{};
    std::vector<Chunking> chunks{};
    [[nodiscard]] bool empty() const { return decomposed.empty() && shards.empty() && chunks.empty(); }
    bool operator==(const Cuts&) const = default;
  };

  std::string fingerprint;
  std::string checksum;  ///< Tells which parts were edited since the figures were computed.
  std::string strategy;
  std::string memory_model = "peak";
  std::string time_model = "stages";
  std::vector<std::string> methods;
  std::string caller;  ///< The device of the example's inputs.
  bool move_random_ops = false;
  std::int64_t in_flight = 1;
  Objective objective;
  Sizing sizing;
  std::vector<Device> devices;
  /// Each module or node with its device's name. To move one, change or add an entry.
  std::vector<std::pair<std::string, std::string>> modules;
  std::vector<Stage> stages;
  std::vector<Region> regions;
  std::vector<Transfer> transfers;
  std::vector<Reason> reasons;
  std::vector<FusedGroup> groups;
  std::vector<Advice> advice;
  std::vector<Example> examples;
  std::vector<Link> links;                      ///< Those that are not nominal.
  std::vector<Node> nodes;                      ///< As they run.
  std::map<std::string, std::int64_t> cache{};  ///< This and the next two are the config's.
  bool donate = false;
  std::map<std::string, double> frequency{};
  std::vector<CacheTensor> cache_tensors{};
  /// Of a dispatched model: its `max_batch`, its `max_length`, and the `max_piece` of a prompt that runs at once.
  std::map<std::string, std::int64_t> limits{};
  std::map<std::string, std::int64_t> bounds{};  ///< The config's.
  std::string constants{};  ///< A hash of the model's settings that `fingerprint` leaves out. Empty in an older plan.
  /// The weights that are kept apart from their operators, each with a device's name or "disk". To move one, change,
  /// add or remove an entry. A module's path stands for all its weights.
  std::map<std::string, std::string> homes{};
  std::vector<Fetch> fetches{};  ///< As they are needed.
  bool refetch = false;          ///< Each node fetches a weight anew. Otherwise a copy serves until its last reader.
  Cuts cuts{};

  [[nodiscard]] std::string to_json() const;
  [[nodiscard]] static Plan from_json(std::string_view text);

  /// One page that needs no other file and no network.
  [[nodiscard]] std::string to_html() const;
  /// The graph of stages, for Graphviz.
  [[nodiscard]] std::string to_dot() const;
  /// The predicted schedule, for Perfetto.
  [[nodiscard]] std::string to_trace() const;

  bool operator==(const Plan&) const = default;
};

/// Prints the plan as a table for people.
CLEAVE_API std::ostream& operator<<(std::ostream& out, const Plan& plan);

}  // namespace cleave
