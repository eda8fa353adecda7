#include <cleave/cleave.h>
#include <torch/version.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <iostream>

#include "cli/commands.h"
#include "support/progress.h"
#include "support/text.h"

namespace {

using cleave::cli::Options;

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

using Command = std::string (*)(const Options&);

/// With --json, whatever a model or a library prints goes to standard error.
void run_and_print(Command command, const Options& options) {
  const int output = options.json ? ::dup(STDOUT_FILENO) : -1;
  if (output >= 0) {
    ::dup2(STDERR_FILENO, STDOUT_FILENO);
  }
  std::ranges::for_each(options.libraries, cleave::load_library);
  const std::string text = command(options);
  if (output >= 0) {
    std::cout.flush();
    static_cast<void>(std::fflush(stdout));
    ::dup2(output, STDOUT_FILENO);
  }
  if (!(std::cout << text << std::flush)) {
    throw cleave::Error("cannot write to standard output\n  check where it goes, and that there is room");
  }
}

/// A flag that can be repeated. CLI11 would read [2,512] as two items of a list.
CLI::Option* add_shapes(CLI::App* sub, const char* flag, std::vector<std::string>& shapes, const char* help) {
  return sub
      ->add_option_function<std::string>(
          flag, [&shapes](const std::string& shape) { shapes.push_back(shape); }, help)
      ->trigger_on_parse()
      ->type_name("SHAPE[:DTYPE]");
}

/// Adds a subcommand that reads a plan, from a JSON file or a split module.
CLI::App* add_reader(CLI::App& app, const std::string& name, const std::string& description, Options& options,
                     Command command) {
  CLI::App* sub = app.add_subcommand(name, description);
  sub->add_option("file", options.model, "A plan, or a split module")->required()->type_name("FILE");
  sub->add_option("--load-library", options.libraries, "A library with custom operators or a device backend")
      ->type_name("FILE")
      ->allow_extra_args(false);
  sub->add_flag("--json", options.json, "Print JSON");
  sub->callback([&options, command] { run_and_print(command, options); });
  return sub;
}

/// Adds a subcommand that takes a model and example inputs.
CLI::App* add_command(CLI::App& app, const std::string& name, const std::string& description, Options& options,
                      Command command) {
  CLI::App* sub = add_reader(app, name, description, options, command);
  sub->get_option("file")->description("A .pt2 file from torch.export, or a TorchScript file");
  CLI::Option* input = add_shapes(sub, "--input", options.input, "One for each argument: 1x3x224x224, 2x16:int64");
  sub->add_option("--inputs", options.inputs, "The arguments, as a tuple or a dict from torch.save")
      ->type_name("FILE")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::Throw)
      ->expected(1)
      ->excludes(input);
  sub->add_option("--method", options.method, "The method that the inputs are for (default: forward)")
      ->type_name("NAME");
  return sub;
}

void add_views(CLI::App* sub, Options& options) {
  sub->add_option("--report", options.report, "Write the plan as one HTML page")->type_name("FILE");
  sub->add_option("--dot", options.dot, "Write the graph of stages, for Graphviz")->type_name("FILE");
  sub->add_option("--trace", options.trace, "Write the predicted schedule, for Perfetto")->type_name("FILE");
}

std::pair<CLI::Option*, CLI::Option*> add_devices(CLI::App* sub, Options& options) {
  sub->get_option("--inputs")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->description("The arguments, as a tuple or a dict from torch.save; one file for each example");
  add_shapes(sub, "--also-input", options.also_input, "As many as --input for each further example")->needs("--input");
  return {sub->add_option("--device", options.devices,
                          "One for each device, in order: cuda:0=8GiB, cpu, cpu[0-3], cuda:0@1; or auto")
              ->type_name("DEVICE[@RANK][=SIZE]")
              ->allow_extra_args(false),
          sub->add_option("--config", options.config, "A JSON config; flags override its keys")->type_name("FILE")};
}

/// A flag that can be repeated, or given several items with commas.
CLI::Option* add_list(CLI::App* sub, const char* flag, std::vector<std::string>& list, const char* type,
                      const char* help) {
  return sub->add_option(flag, list, help)->type_name(type)->delimiter(',')->allow_extra_args(false);
}

/// The flag for a key of the config, or null if the key has none.
template <class Field>
CLI::Option* add_key(CLI::App* sub, const cleave::Key& key, Field& field) {
  const std::string flag = "--" + cleave::replaced(key.name, "_", "-");
  const std::string help(key.help);
  const std::string value(key.value);
  if (help.empty()) {
    return nullptr;
  }
  if constexpr (std::same_as<Field, bool>) {
    return sub->add_flag(flag, field, help);
  } else if constexpr (std::same_as<Field, std::int64_t>) {
    return sub->add_option(flag, field, help)->type_name(value)->check(CLI::PositiveNumber);
  } else if constexpr (std::same_as<Field, std::string>) {
    CLI::Option* option = sub->add_option(flag, field, help)->type_name(value);
    return key.syntax == cleave::Syntax::kWord ? option->transform(cleave::lower_case) : option;
  } else if constexpr (std::same_as<Field, std::vector<std::string>>) {
    return add_list(sub, flag.c_str(), field, value.c_str(), help.c_str());
  } else {
    return nullptr;
  }
}

/// Adds the flags that steer planning, and returns them: a ready plan excludes them all.
std::vector<CLI::Option*> add_planning(CLI::App* sub, Options& options) {
  const auto [device, config] = add_devices(sub, options);
  std::vector<CLI::Option*> flags{
      device,
      config,
      sub->add_option("--device-map", options.device_map, "Follow accelerate's device_map, as JSON")->type_name("FILE"),
      add_list(sub, "--max-memory", options.max_memory, "DEVICE=SIZE,...", "accelerate's max_memory: 0=8GiB,cpu=32GiB"),
      sub->add_option("--profile", options.profile, "Measured costs, from `cleave profile`")->type_name("FILE"),
      add_list(sub, "--supported-ops", options.supported_ops, "OP,...", "All that the devices other than cpu support"),
      add_list(sub, "--unsupported-ops", options.unsupported_ops, "OP,...", "What the devices other than cpu lack"),
      add_list(sub, "--pin", options.pin, "MODULE=DEVICE", "Put a module or a node on a device"),
      add_list(sub, "--bounds", options.bounds, "NODE=COUNT,...", "The most that a mask, nonzero or NMS selects"),
      sub->add_option("--reserve", options.reserve, "What to leave free on each device other than cpu")
          ->type_name("SIZE"),
  };
  cleave::for_each_key(
      [&](const cleave::Key& key, auto& field) {
        if (CLI::Option* flag = add_key(sub, key, field)) {
          flags.push_back(flag->each([&options, key](const std::string& value) {
            if (!value.empty()) {
              options.given.insert(key.name);
            }
          }));
        }
      },
      options.keys);
  return flags;
}

std::vector<CLI::Option*> add_plan_or_planning(CLI::App* sub, Options& options) {
  std::vector<CLI::Option*> all = add_planning(sub, options);
  CLI::Option* plan =
      sub->add_option("--plan", options.plan, "A plan from `cleave plan -o`, perhaps edited")->type_name("FILE");
  for (CLI::Option* option : all) {
    plan->excludes(option);
  }
  all.push_back(plan);
  return all;
}

void add_commands(CLI::App& app, Options& options) {
  namespace cli = cleave::cli;
  add_command(app, "inspect", "Show a model's methods, weights and operators; with inputs, its memory", options,
              cli::inspect)
      ->add_flag("--names", options.names, "List just the names of its values, for prune and --pin");

  CLI::App* profile =
      add_command(app, "profile", "Time each node on the devices, for --profile", options, cli::profile);
  add_devices(profile, options);
  profile->add_option("-o,--output", options.output, "Write the profile as JSON")->type_name("FILE");

  CLI::App* plan = add_command(app, "plan", "Choose a device for each node, and print the plan", options, cli::plan);
  add_plan_or_planning(plan, options);
  plan->add_option("-o,--output", options.output, "Write the plan as JSON")->type_name("FILE");

  CLI::App* split = add_command(app, "split", "Write a drop-in module that runs on the devices", options, cli::split);
  add_plan_or_planning(split, options);
  split->add_option("-o,--output", options.output, "The split: TorchScript, or a placed .pt2")
      ->type_name("FILE")
      ->required();

  CLI::App* show = add_reader(app, "show", "Print a saved plan, or write it in another form", options, cli::show);
  add_views(show, options);
  for (CLI::App* sub : {plan, split}) {
    add_views(sub, options);
    sub->add_option("--export-device-map", options.export_device_map, "Write accelerate's device_map and max_memory")
        ->type_name("FILE");
  }

  CLI::App* explain =
      add_command(app, "explain", "Tell why nodes are where they are, and what would help most", options, cli::explain);
  explain->get_option("file")->description("A plan, a split module, or a model to plan now");
  explain->add_option("names", options.subjects, "Modules, nodes or operators (default: all)")->type_name("NAME");
  add_plan_or_planning(explain, options);

  add_reader(app, "diff", "Compare two plans", options, cli::diff)
      ->add_option("other", options.other_plan, "The same, for the later one")
      ->required()
      ->type_name("FILE");

  CLI::App* prune = add_command(app, "prune", "Write the part of a model that some values need", options, cli::prune);
  add_list(prune, "--outputs", options.outputs, "NAME,...",
           "Modules, nodes or positions to return (default: the result)");
  add_list(prune, "--new-inputs", options.new_inputs, "NAME,...",
           "The values to take as arguments (default: the model's)");
  add_list(prune, "--reserved", options.reserved, "PATH,...",
           "Weights and submodules to keep although they are unused");
  prune->add_option("-o,--output", options.output, "The pruned module")->type_name("FILE")->required();

  CLI::App* fuse = add_command(app, "fuse", "Write a drop-in module that runs quicker on the host", options, cli::fuse);
  fuse->add_flag("--lone-ops", options.lone_ops, "Also wrap elementwise operators that have no neighbour to join");
  fuse->add_flag("--exact", options.exact, "Fuse only chains and norms: pack no weights, and reorder no sums");
  fuse->add_option("-o,--output", options.output, "The fused module")->type_name("FILE")->required();

  CLI::App* verify =
      add_command(app, "verify", "Run a split beside its original, and compare them", options, cli::verify);
  CLI::Option* ready =
      verify->add_option("split", options.split_model, "The split file; without it, the model is split now");
  for (CLI::Option* option : add_plan_or_planning(verify, options)) {
    ready->type_name("FILE")->excludes(option);
  }
  verify->add_option("--rtol", options.rtol, "Relative tolerance")
      ->capture_default_str()
      ->check(CLI::NonNegativeNumber);
  verify->add_option("--atol", options.atol, "Absolute tolerance")
      ->capture_default_str()
      ->check(CLI::NonNegativeNumber);

  CLI::App* run = add_command(app, "run", "Run a model once, and describe its result", options, cli::run);
  run->add_option("-o,--output", options.output, "Write the result, for torch.load")->type_name("FILE");
  run->add_option("--trace", options.trace,
                  "Call a split five more times, and write its predicted and measured schedule")
      ->type_name("FILE");
  run->add_option("--timeout", options.timeout, "Seconds after which a rank counts as stalled")->capture_default_str();
  for (CLI::App* sub : {verify, run}) {
    sub->add_option("--map-location", options.map_location, "Run on this device, whatever the file says")
        ->type_name("DEVICE");
  }
}

int run_command(int count, char** arguments) {
  cleave::allow_progress_bars();
  Options options;
  CLI::App app("Splits a PyTorch model over several devices.", "cleave");
  app.set_version_flag("--version", "cleave " CLEAVE_VERSION " (LibTorch " TORCH_VERSION ")");
  app.require_subcommand(1);
  app.footer("Example:\n  cleave split model.pt --input 1x3x224x224 --device cuda:0=8GiB --device cpu -o split.pt");
  app.failure_message([](const CLI::App* /*app*/, const CLI::Error& error) {
    return "error: " + cleave::printable(error.what()) + "\n  see cleave --help, or cleave COMMAND --help\n";
  });
  add_commands(app, options);
  try {
    app.parse(count, arguments);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  return 0;
}

}  // namespace

int main(int count, char** arguments) {
  try {
    return run_command(count, arguments);
  } catch (const cleave::Error& error) {
    std::cerr << "error: " << cleave::printable(error.what()) << "\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << cleave::printable(cleave::root_cause(error.what())) << "\n";
  }
  return kFailed;
}
