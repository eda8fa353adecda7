#include <ATen/Parallel.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <cleave/sim.h>
#include <sched.h>
#include <torch/csrc/jit/frontend/resolver.h>
#include <torch/library.h>

#include <condition_variable>

#include "helpers/errors.h"
#include "helpers/modules.h"

namespace cleave::test {
namespace {

/// Lets the operator `meet` through once this many calls have come, so a test passes only if they overlap.
struct Meeting {
  std::mutex mutex;
  std::condition_variable changed;
  int missing = 0;

  static Meeting& instance() {
    static auto* const meeting = new Meeting();
    return *meeting;
  }

  void expect(int calls) {
    const std::scoped_lock lock(mutex);
    missing = calls;
    changed.notify_all();
  }

  void wait_until_missing(int calls) {
    std::unique_lock lock(mutex);
    changed.wait_for(lock, std::chrono::seconds(20), [&] { return missing <= calls; });
  }

  void attend() {
    std::unique_lock lock(mutex);
    --missing;
    changed.notify_all();
    TORCH_CHECK(changed.wait_for(lock, std::chrono::seconds(20), [&] { return missing <= 0; }), "nobody else came");
  }
};

TORCH_LIBRARY(pipeline_test, library) {
  library.def("meet(Tensor x, int when) -> Tensor", [](const at::Tensor& x, std::int64_t when) {
    if (!x.is_meta() && x.sum().item<double>() == static_cast<double>(std::abs(when))) {
      Meeting::instance().attend();
    }
    return x.clone();
  });
  library.def("whereabouts(Tensor x) -> Tensor", [](const at::Tensor& /*x*/) {
    cpu_set_t cores{};
    sched_getaffinity(0, sizeof(cores), &cores);
    return at::tensor({sched_getcpu(), CPU_COUNT(&cores), at::get_num_threads()});
  });
}

/// The source may use `ops.meet` and `ops.whereabouts`.
Module script_with_ops(const std::string& body) {
  struct Resolver : torch::jit::Resolver {
    std::shared_ptr<torch::jit::SugaredValue> resolveValue(const std::string& name,
                                                           torch::jit::GraphFunction& /*function*/,
                                                           const torch::jit::SourceRange& /*place*/) override {
      return name == "ops" ? std::make_shared<torch::jit::BuiltinModule>("pipeline_test") : nullptr;
    }
  };
  Module module("Model");
  module.define("def forward(self, x):\n  " + body + "\n", std::make_shared<Resolver>());
  return module;
}

Inputs number(double value) {
  return {at::zeros({1}).fill_(value)};
}

double value_of(std::future<c10::IValue> future) {
  return future.get().toTensor().item<double>();
}

/// The nodes go on the hosts a and b by turns.
Module on_two_hosts(const Module& module, const Inputs& example, const std::vector<std::string>& nodes) {
  Config config{.devices = {{"cpu", "a"}, {"cpu", "b"}}};
  for (const std::string& node : nodes) {
    config.pin.emplace(node, config.pin.size() % 2 == 0 ? "a" : "b");
  }
  return reloaded(split(module, example, config));
}

Module two_meetings(const std::string& body) {
  Meeting::instance().expect(0);
  return on_two_hosts(script_with_ops("meet = ops.meet\n  " + body), number(0),
                      {"pipeline_test::meet", "pipeline_test::meet#2"});
}

TEST(Pipeline, TwoRequestsAreInTwoStagesAtOnce) {
  Pipeline pipeline(two_meetings("return meet(meet(x, 2), 1)"));
  Meeting::instance().expect(2);
  std::future<c10::IValue> first = pipeline.submit(number(1));
  EXPECT_EQ(value_of(pipeline.submit(number(2))), 2);
  EXPECT_EQ(value_of(std::move(first)), 1);
  pipeline.close();
  for (const StageCounters& stage : pipeline.counters()) {
    EXPECT_TRUE(stage.requests == 2 && stage.busy_seconds > 0 && stage.queued == 0 && stage.most_queued >= 1);
  }
  EXPECT_EQ(pipeline.counters().size(), 2);
}

TEST(Pipeline, TwoRequestsAreInTwoStagesOfOneBranchOrLoopAtOnce) {
  for (const std::string head : {"if x.dim() == 1:", "for _ in range(x.size(0)):"}) {
    Pipeline pipeline(two_meetings(head + "\n    x = meet(meet(x, 2), 1)\n  return x"));
    Meeting::instance().expect(2);
    std::future<c10::IValue> first = pipeline.submit(number(1));
    // The second request could overtake the first and hold the first device, were it submitted at once.
    Meeting::instance().wait_until_missing(1);
    EXPECT_EQ(value_of(pipeline.submit(number(2))), 2);
    EXPECT_EQ(value_of(std::move(first)), 1);
  }
}

TEST(Pipeline, IndependentStagesOfOneRequestRunSideBySide) {
  Pipeline pipeline(two_meetings("return meet(x, 1), meet(x, -1) * 2"));
  Meeting::instance().expect(2);
  EXPECT_EQ(pipeline.submit(number(1)).get().toTupleRef().elements()[1].toTensor().item<double>(), 2);
}

TEST(Pipeline, AStageThatJoinsTwoBranchesRunsItsOwnMeanwhile) {
  Pipeline pipeline(two_meetings("return meet(x, 1) - meet(x, -1) * 3"));
  Meeting::instance().expect(2);
  EXPECT_EQ(value_of(pipeline.submit(number(1))), -2);
  pipeline.close();
  const std::vector<StageCounters> counters = pipeline.counters();
  ASSERT_EQ(counters.size(), 2);
  EXPECT_TRUE(counters[0].requests == 1 && counters[1].requests == 1);
}

TEST(Pipeline, AnExceptionFailsOnlyItsOwnRequest) {
  const Module module = script("def forward(self, x):\n  y = x + 1\n  assert bool(y > 0), 'negative'\n  return y * 2");
  Pipeline pipeline(on_two_hosts(module, number(0), {"aten::add", "aten::mul"}));
  std::future<c10::IValue> bad = pipeline.submit(number(-5));
  EXPECT_EQ(value_of(pipeline.submit(number(1))), 4);
  EXPECT_TRUE(fails_with<std::exception>([&] { bad.get(); }, {"negative"}));
  EXPECT_TRUE(fails_with([&] { pipeline.submit({1}); }, {"forward takes"}));
}

TEST(Pipeline, CancellingAndAStageThatNeverEndsFailTheRequestsUnderWay) {
  for (const bool cancels : {true, false}) {
    Pipeline pipeline(two_meetings("return meet(meet(x, 1), 7)"), {.timeout = cancels ? 60 : 0.05});
    Meeting::instance().expect(99);
    std::future<c10::IValue> stuck = pipeline.submit(number(1));
    if (cancels) {
      pipeline.cancel();
    } else {
      EXPECT_TRUE(fails_with([&] { pipeline.close(); }, {"stage_0 has not ended"}));
    }
    EXPECT_TRUE(fails_with([&] { stuck.get(); }, {cancels ? "cancelled" : "stage_0 has not ended"}));
    EXPECT_THROW(pipeline.submit(number(1)), Error);
    Meeting::instance().expect(0);
  }
}

TEST(Pipeline, AWorkerHasItsCoresAndAThreadForEach) {
  const Module module = script_with_ops("return ops.whereabouts(x)");
  const int core = sched_getcpu();
  const int threads = at::get_num_threads();
  Pipeline pipeline(split(module, number(0), {.devices = {{.device = "cpu", .cores = {core}}}}));
  EXPECT_TRUE(same(at::tensor({core, 1, 1}), pipeline.submit(number(0)).get()));
  EXPECT_EQ(std::async(std::launch::async, at::get_num_threads).get(), threads);
  const Module elsewhere = split(module, number(0), {.devices = {{.device = "cpu", .cores = {core, 1023}}}});
  EXPECT_TRUE(fails_with([&] { Pipeline{elsewhere}; }, {"core 1023", "cannot use"}));
}

Module two_layers() {
  return script("def forward(self, x):\n  return torch.tanh(x.mm(self.a)).mm(self.b)",
                {{"a", normal({64, 64}, 1)}, {"b", normal({64, 64}, 2)}});
}

TEST(Pipeline, ReplicasShareTheRequests) {
  Config config = on_sims(2, 1 << 20);
  config.saturate_host = true;
  const Inputs example{normal({8, 64})};
  const Module result = split(two_layers(), example, config);
  const std::int64_t before = sim::allocated_bytes(1);
  Pipeline pipeline(result);
  EXPECT_EQ(sim::allocated_bytes(1) - before, 2 * 64 * 64 * 4);
  for (int i = 0; i < 4; ++i) {
    EXPECT_TRUE(same(two_layers().forward({normal({8, 64}, i)}), pipeline.submit({normal({8, 64}, i)}).get()));
  }
  const std::vector<StageCounters> counters = pipeline.counters();
  ASSERT_EQ(counters.size(), 2);
  EXPECT_TRUE(counters[0].requests == 2 && counters[1].requests == 2 && counters[1].device == "sim:1");
}

TEST(Pipeline, ThePlanHasRoomForTheRequestsInFlight) {
  constexpr std::int64_t kTensor = std::int64_t{512} * 64 * 4;
  const Inputs example{normal({512, 64})};
  Config config = on_sims(2);
  config.pin = {{"aten::mm", "sim:0"}, {"aten::tanh", "sim:0"}, {"aten::mm#2", "sim:1"}};
  const Plan alone = plan(two_layers(), example, config);
  config.in_flight = 3;
  const Plan three = plan(two_layers(), example, config);
  EXPECT_EQ(three.devices[0].peak_bytes - alone.devices[0].peak_bytes, 2 * kTensor);  // The results of tanh that wait.

  config.devices[0].memory = three.devices[0].peak_bytes;
  config.in_flight = 4;
  EXPECT_THROW(plan(two_layers(), example, config), Error);
  config.in_flight = 1;
  const std::int64_t before = sim::allocated_bytes(0);
  Pipeline pipeline(split(two_layers(), example, config));
  EXPECT_EQ(pipeline.in_flight(), 3);
  sim::reset_peaks();
  for (int i = 0; i < 50; ++i) {
    pipeline.submit(example);
  }
  pipeline.close();
  EXPECT_LE(sim::peak_bytes(0) - before, three.devices[0].peak_bytes);
}

TEST(Pipeline, TakesMoreRequestsWhereTheyReturnToADevice) {
  const auto in_flight_of = [](int stages) {
    Config config = on_sims(2);
    std::string body = "x";
    for (int i = 0; i < stages; ++i) {
      body += ".tanh()";
      config.pin[i == 0 ? "aten::tanh" : "aten::tanh#" + std::to_string(i + 1)] = i % 2 == 0 ? "sim:0" : "sim:1";
    }
    return Pipeline(split(script("def forward(self, x):\n  return " + body), number(1), config)).in_flight();
  };
  EXPECT_EQ(in_flight_of(2), 4);
  EXPECT_EQ(in_flight_of(5), 7);
  EXPECT_EQ(in_flight_of(9), 8);
}

TEST(Pipeline, MicroBatchesAreJoinedOrRefused) {
  const auto in_three = [](const std::string& result, bool vouches = false) {
    const Module module = script("def forward(self, x, scale, n: int):\n  return " + result);
    const Inputs example{normal({7, 4}), normal({4}, 1), 5};
    Pipeline pipeline(split(module, example, on_sims(1)), {.micro_batches = 3, .rows_are_independent = vouches});
    const c10::IValue joined = pipeline.submit(example).get();
    EXPECT_EQ(pipeline.counters().at(0).requests, 3);
    EXPECT_TRUE(same(module.get_method("forward")(example), joined));
  };
  in_three("x * scale, [x + 1], {'k': x.sum(1)}, n");
  EXPECT_TRUE(fails_with([&] { in_three("x.sum()"); }, {"cannot prove", "aten::sum"}));
  EXPECT_TRUE(fails_with([&] { in_three("x.sum()", /*vouches=*/true); }, {"cannot be joined"}));
  EXPECT_TRUE(fails_with([&] { in_three("x * 2, x.size(0)", /*vouches=*/true); }, {"cannot be joined"}));
  EXPECT_TRUE(fails_with([&] { in_three("x * scale.add_(1)"); }, {"micro-batches would repeat"}));
}

TEST(Pipeline, RefusesWhatItCannotRun) {
  const Module result = split(two_layers(), {normal({1, 64})}, on_sims(1));
  EXPECT_TRUE(fails_with([] { Pipeline{two_layers()}; }, {"not split"}));
  EXPECT_TRUE(fails_with([&] { Pipeline(result, {.method = "encode"}); }, {"does not split encode", "forward"}));
  EXPECT_TRUE(fails_with([&] { Pipeline(result, {.in_flight = 0}); }, {"in_flight"}));
  EXPECT_TRUE(fails_with([&] { Pipeline(result, {.timeout = 0}); }, {"timeout"}));
  EXPECT_TRUE(fails_with([&] { Pipeline(result, {.in_flight = 4097}); }, {"1 to 4096"}));
}

}  // namespace
}  // namespace cleave::test
