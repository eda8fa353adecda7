#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>

#include <random>

#include "frontend/machine.h"
#include "helpers/random_program.h"
#include "ir/values.h"
#include "runtime/executor/request.h"
#include "support/text.h"

namespace cleave::test {
namespace {

using c10::IValue;
using Submit = std::function<std::future<IValue>(const Inputs&)>;

/// Submits the calls three times over without waiting, and returns each one's result or error, and its arguments.
IValue outcomes_of(const RandomProgram& program, const Submit& submit) {
  const at::NoGradGuard no_grad;
  at::manual_seed(0);
  std::vector<std::pair<std::future<IValue>, IValue>> calls;
  for (std::size_t i = 0; i < 3 * program.calls.size(); ++i) {
    const IValue arguments = deep_copy(c10::ivalue::Tuple::create(program.calls[i % program.calls.size()]));
    calls.emplace_back(submit(arguments.toTupleRef().elements().vec()), arguments);
  }
  std::vector<IValue> outcomes;
  for (auto& [future, arguments] : calls) {
    try {
      outcomes.push_back(future.get());
    } catch (const std::exception& error) {
      outcomes.emplace_back(root_cause(error.what()));
    }
    outcomes.push_back(arguments);
  }
  return c10::ivalue::Tuple::create(outcomes);
}

/// The executor has faults of its own, so the original may be optimised or not. And a result that is the module's own
/// state goes on changing, unless the state is on another device than the caller.
testing::AssertionResult as_the_original(const RandomProgram& program, const IValue& actual) {
  const auto compare = [&](bool optimise, bool copies) {
    const torch::jit::GraphOptimizerEnabledGuard guard(optimise);
    Module module = program.module();
    const auto is_state = [&](const at::Tensor& tensor) {
      bool found = false;
      for_each_tensor(module._ivalue(), [&](const at::Tensor& own) { found = found || own.is_alias_of(tensor); });
      return found;
    };
    const auto call_now = [&](const Inputs& inputs) {
      DeepCopy copy_state(
          [&](const at::Tensor& tensor) { return copies && is_state(tensor) ? tensor.clone() : tensor; });
      std::packaged_task<IValue()> call([&] { return copy_state(module.forward(inputs)); });
      call();
      return call.get_future();
    };
    return same(outcomes_of(program, call_now), actual);
  };
  if (compare(true, true) || compare(true, false) || compare(false, false)) {
    return testing::AssertionSuccess();
  }
  return compare(false, true) << "\n" << actual.toTupleRef().elements()[0];
}

TEST(Pipeline, RandomProgramsKeepTheirResultsErrorsDrawsAndState) {
  for (const unsigned seed : seeds(100)) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Plan plan = scattered_plan(program.module(), program.calls[0], 3, seed);
    if (program.runs() && !plan.stages.empty()) {
      const Module split = cleave::apply(program.module(), plan);
      Pipeline pipeline(seed % 2 == 0 ? split : reloaded(split));
      EXPECT_TRUE(as_the_original(program,
                                  outcomes_of(program, [&](const Inputs& inputs) { return pipeline.submit(inputs); })));
    }
  }
}

/// Ranks in one process. Each has a module of its own, and gets copies of what the others send.
class Ranks {
 public:
  Ranks(const Module& split, const Plan& plan) {
    for (std::int64_t rank = 0; rank < ranks_of(plan); ++rank) {
      loaded_.push_back(
          std::make_shared<LoadedPlan>(load_plan(reloaded(split), plan, "forward", torch_devices_of(plan), rank)));
      std::vector<SegmentRule> rules;
      for (const ExecutionPlan::Segment& segment : loaded_.back()->execution.segments) {
        rules.push_back({segment.after,
                         std::vector<std::size_t>(segment.rank == rank && segment.graph ? 1 : 0, rules.size() % 2),
                         segment.in_turn});
      }
      schedulers_.push_back(std::make_unique<Scheduler>(rules, 4, [](std::size_t /*worker*/) {}));
    }
  }

  std::future<IValue> submit(const Inputs& inputs) {
    const auto promise = std::make_shared<std::promise<IValue>>();
    std::future<IValue> future = promise->get_future();
    schedulers_[0]->submit(std::make_shared<Request>(loaded_[0], post(), inputs, Caller::current(*loaded_[0], inputs),
                                                     reply_to(promise), nullptr));
    return future;
  }

  void close() {
    for (const auto& each : schedulers_) {
      each->join(Duration(60));
    }
    for (const auto& [now, then] : posted_) {  // A real channel reads them at any later time.
      EXPECT_TRUE(same(then, now));
    }
  }

 private:
  Send post() {
    return [this](std::int64_t rank, Message message) {
      for (at::Tensor& tensor : message.tensors) {
        if (tensor.defined() && !is_hollow(tensor)) {
          const std::scoped_lock lock(mutex_);
          posted_.emplace_back(tensor, tensor.clone());
          tensor = tensor.clone();
        }
      }
      schedulers_[rank]->arrive(message.request, message.segment, std::make_shared<Request>(loaded_[rank], post()),
                                [&](Job& job) { dynamic_cast<Request&>(job).accept(message); });
    };
  }

  std::mutex mutex_;
  std::vector<std::pair<at::Tensor, at::Tensor>> posted_;
  std::vector<std::shared_ptr<const LoadedPlan>> loaded_;
  std::vector<std::unique_ptr<Scheduler>> schedulers_;
};

/// With as many of a few random pins as the constraints allow.
Plan plan_on_three_ranks(const RandomProgram& program, unsigned seed) {
  std::mt19937 random(seed);
  Config config{.devices = {{.device = "cpu"}, {.device = "cpu", .rank = 1}, {.device = "cpu", .rank = 2}}};
  Plan best = plan(program.module(), program.calls[0], config);
  std::vector<std::string> nodes;
  for (const Plan::Reason& each : best.reasons) {
    std::ranges::copy(each.nodes, std::back_inserter(nodes));
  }
  for (int tries = 0; tries < 10 && !nodes.empty(); ++tries) {
    Config pinned = config;
    pinned.pin[nodes[random() % nodes.size()]] = tries % 2 == 0 ? "cpu@1" : "cpu@2";
    try {
      best = plan(program.module(), program.calls[0], pinned);
      config = pinned;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the pin conflicts with another constraint.
    }
  }
  return best;
}

TEST(Pipeline, RandomProgramsOnSeveralRanksDoLikewiseOrAreRefused) {
  std::size_t spread = 0;
  std::size_t refused = 0;
  std::vector<unsigned> all = seeds(100);
  all.insert(all.end(), {1080, 1307});  // An argument goes to another rank and back before it is written to.
  for (const unsigned seed : all) {
    const RandomProgram program = random_program(seed);
    SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + program.source);
    const Plan plan = plan_on_three_ranks(program, seed);
    if (!program.runs() || std::ranges::count(plan.stages, "cpu", &Plan::Stage::device) == std::ssize(plan.stages)) {
      continue;
    }
    ++spread;
    try {
      Ranks ranks(cleave::apply(program.module(), plan), plan);
      EXPECT_TRUE(
          as_the_original(program, outcomes_of(program, [&](const Inputs& inputs) { return ranks.submit(inputs); })));
      ranks.close();
    } catch (const Error& error) {
      const bool takes_gradients = program.source.find("requires_grad_") != std::string::npos;
      EXPECT_NE(std::string_view(error.what()).find(takes_gradients ? " rank" : "ranks hold copies"),
                std::string_view::npos)
          << error.what();
      ++refused;
    }
  }
  std::cout << refused << " of " << spread << " were refused\n";
  EXPECT_GT(spread - refused, seeds(100).size() / 4);
}

}  // namespace
}  // namespace cleave::test
