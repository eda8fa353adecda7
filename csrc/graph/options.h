#pragma once

#include <cleave/basic_config.h>

#include <cstdint>
#include <string_view>
#include <variant>

namespace cleave {

/// A config without its examples: all that the planner reads.
using PlanOptions = BasicConfig<std::monostate>;

/// How a key's value is read, where its type does not say.
enum class Syntax : std::uint8_t {
  kPlain,
  kWord,        ///< Letter case and outer spaces mean nothing.
  kAccelerate,  ///< As accelerate writes it.
};

struct Key {
  std::string_view name;
  /// With a help text, the command gets a flag of the same name, with `-` for `_`. `value` is what the flag takes.
  std::string_view help{};
  std::string_view value{};
  Syntax syntax = Syntax::kPlain;
};

/// Lists a config's keys, other than `methods`, by calling `visit(key, field...)` with that key's field of each config.
/// The JSON reader, the command's flags and the planner's copy of a config are all derived from this list.
template <class Visit, class... Configs>
void for_each_key(const Visit& visit, Configs&... configs) {
  visit(Key{.name = "devices"}, configs.devices...);
  visit(Key{.name = "strategy",
            .help = "auto (default), single, capability, size_based, sparse_nn, cost_aware, kl_based or aot_based",
            .value = "NAME",
            .syntax = Syntax::kWord},
        configs.strategy...);
  visit(Key{.name = "objective", .help = "latency (default) or throughput", .value = "NAME", .syntax = Syntax::kWord},
        configs.objective...);
  visit(Key{.name = "overflow",
            .help = "For weights that stay on the host: auto (default), stream or compute",
            .value = "NAME",
            .syntax = Syntax::kWord},
        configs.overflow...);
  visit(Key{.name = "shard",
            .help = "Cut operators that are too large: auto (default), any or off",
            .value = "NAME",
            .syntax = Syntax::kWord},
        configs.shard...);
  visit(Key{.name = "move_random_ops", .help = "Let random operators use any device's generator"},
        configs.move_random_ops...);
  visit(Key{.name = "pin"}, configs.pin...);
  visit(Key{.name = "keep_together", .help = "Keep a module on one device", .value = "MODULE"},
        configs.keep_together...);
  visit(Key{.name = "require_full_support", .help = "Fail if any operator needs the fallback"},
        configs.require_full_support...);
  visit(Key{.name = "stage_prefix", .help = "What stages' names start with", .value = "TEXT"}, configs.stage_prefix...);
  visit(Key{.name = "fuse", .help = "Run layers and chains as one kernel each; the split then needs Cleave"},
        configs.fuse...);
  visit(Key{.name = "fuse_exact", .help = "With --fuse: pack no weights, and reorder no sums"}, configs.fuse_exact...);
  visit(Key{.name = "in_flight", .help = "Leave room for this many requests of a pipeline", .value = "COUNT"},
        configs.in_flight...);
  visit(Key{.name = "advise", .help = "Find what would help most, for `cleave explain`"}, configs.advise...);
  visit(Key{.name = "bounds"}, configs.bounds...);
  visit(Key{.name = "cache"}, configs.cache...);
  visit(Key{.name = "donate"}, configs.donate...);
  visit(Key{.name = "frequency"}, configs.frequency...);
  visit(Key{.name = "device_map", .syntax = Syntax::kAccelerate}, configs.device_map...);
  visit(Key{.name = "max_memory", .syntax = Syntax::kAccelerate}, configs.max_memory...);
  visit(Key{.name = "allows_single_node_partition", .help = "capability: keep groups with one computing node"},
        configs.allows_single_node_partition...);
  visit(Key{.name = "non_compute_ops", .help = "capability: what does not count as computing", .value = "OP,..."},
        configs.non_compute_ops...);
  visit(Key{.name = "allowed_single_node_partition_ops", .help = "capability: what may stand alone", .value = "OP,..."},
        configs.allowed_single_node_partition_ops...);
  visit(Key{.name = "remove_bookend_non_compute_ops",
            .help = "capability: trim what does not compute off a group's ends"},
        configs.remove_bookend_non_compute_ops...);
  visit(Key{.name = "min_block_size", .help = "capability: the fewest computing nodes in a group", .value = "COUNT"},
        configs.min_block_size...);
  visit(Key{.name = "profile"}, configs.profile...);
  visit(Key{.name = "links"}, configs.links...);
  visit(Key{.name = "memory_model", .help = "peak (default) or additive", .value = "NAME", .syntax = Syntax::kWord},
        configs.memory_model...);
  visit(Key{.name = "time_model", .help = "stages (default) or dataflow", .value = "NAME", .syntax = Syntax::kWord},
        configs.time_model...);
  visit(Key{.name = "one_stage_each", .help = "auto: never return to a device"}, configs.one_stage_each...);
  visit(Key{.name = "saturate_host", .help = "Copy the stages to idle devices"}, configs.saturate_host...);
  visit(Key{.name = "node_to_partition"}, configs.node_to_partition...);
  visit(Key{.name = "partition_to_devices"}, configs.partition_to_devices...);
  visit(Key{.name = "strict"}, configs.strict...);
  visit(Key{.name = "verbose"}, configs.verbose...);
}

template <class Methods>
PlanOptions options_of(const BasicConfig<Methods>& config) {
  PlanOptions options;
  for_each_key([](const Key& /*key*/, auto& to, const auto& from) { to = from; }, options, config);
  return options;
}

}  // namespace cleave
