// These tests link no LibTorch.
#include "planner/planner.h"

#include <gtest/gtest.h>

#include <sstream>

#include "helpers/errors.h"
#include "helpers/placing.h"
#include "planner/rewrites.h"
#include "support/fail.h"

namespace cleave::test {
namespace {

/// Four layers in a row. Each has 100 bytes of weights and makes 10 bytes.
Model four_layers() {
  Model model{chain({{100, 10}, {100, 10}, {100, 10}, {100, 10}}, /*unit=*/1)};
  const std::vector<std::pair<std::string, std::string>> layers{{"encoder.0", "aten::linear"},
                                                                {"encoder.1", "aten::linear"},
                                                                {"pool", "aten::fft_rfft"},
                                                                {"head", "aten::linear"}};
  for (std::size_t i = 0; i < layers.size(); ++i) {
    Task& task = model.graph.tasks[static_cast<TaskId>(i + 1)];
    std::tie(task.module, task.op) = layers[i];
    task.name = task.module + "/" + task.op;
  }
  return model;
}

/// Two accelerators that lack FFTs, and the host.
PlanOptions with_pin_and_support() {
  return {.devices = {{.device = "sim:0", .memory = 250, .unsupported_ops = {"fft_*"}},
                      {.device = "sim:1", .memory = 250, .unsupported_ops = {"fft_*"}},
                      device("cpu")},
          .pin = {{"encoder", "sim:1"}}};
}

using Modules = std::vector<std::pair<std::string, std::string>>;

TEST(Planner, PlansAndPrintsAHandMadeGraphWithPinsAndSupport) {
  const Plan made = plan(four_layers(), with_pin_and_support());
  // The encoder fills sim:1, only the host has the FFT, and the head goes to the accelerator that has room.
  EXPECT_EQ(made.modules, (Modules{{"encoder", "sim:1"}, {"pool", "cpu"}, {"head", "sim:0"}}));
  EXPECT_EQ(made.devices[0].peak_bytes, 100 + 10 + 10);
  EXPECT_EQ(made.devices[1].peak_bytes, 200 + 10 + 10);
  EXPECT_EQ(made.nodes[2].unsupported_on, (std::vector<std::string>{"sim:0", "sim:1"}));
  EXPECT_EQ(Plan::from_json(made.to_json()), made);

  std::ostringstream text;
  text << made;
  for (const char* part : {"220 B of 250 B", "encoder", "3 stages"}) {
    EXPECT_NE(text.str().find(part), std::string::npos) << part << " is not in\n" << text.str();
  }
}

TEST(Planner, RevisesAnEditedPlanAndKeepsItsSupport) {
  const Plan made = plan(four_layers(), with_pin_and_support());
  const auto moved = [&](std::size_t entry, const std::string& device) {
    Plan edited = made;
    edited.modules[entry].second = device;
    return revise(four_layers(), edited);
  };
  const Plan revised = moved(2, "cpu");
  EXPECT_EQ(revised.strategy, "edited");
  EXPECT_EQ(revised.stages.size(), 2);
  EXPECT_EQ(revised.devices[0].peak_bytes, 0);
  EXPECT_EQ(revised.devices[2].weight_bytes, 200);
  EXPECT_TRUE(fails_with([&] { moved(1, "sim:0"); }, {"pool/aten::fft_rfft cannot go on sim:0", "not supported"}));
  EXPECT_TRUE(fails_with([&] { moved(2, "sim:1"); }, {"sim:1 would need 320 B, and has 250 B"}));
}

TEST(Planner, TellsARefusalFromAWrongOption) {
  PlanOptions options = with_pin_and_support();
  options.devices[1].memory = 150;
  options.overflow = "compute";
  EXPECT_THROW(plan(four_layers(), options), NoPlacement);
  options.pin = {{"encodr", "sim:1"}};
  try {
    plan(four_layers(), options);
    ADD_FAILURE() << "nothing was thrown";
  } catch (const Error& error) {
    EXPECT_EQ(dynamic_cast<const NoPlacement*>(&error), nullptr) << error.what();
  }
}

TEST(Planner, TheLastStageEndsAtThePlansLatency) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    PlanOptions options{.strategy = seed % 3 == 0 ? "auto" : "size_based"};
    for (const char* name : {"sim:0", "sim:1", "sim:2"}) {
      options.devices.push_back({.device = name, .memory = 300, .asynchronous = seed % 2 == 0});
    }
    options.devices.push_back(device("cpu"));
    options.links = {{.bandwidth = 1e6, .latency = 1e-5}};
    const Plan made = plan({random_graph(8, seed)}, options);
    Seconds end = 0;
    for (const Plan::Stage& stage : made.stages) {
      end = std::max(end, stage.start + stage.time);
    }
    EXPECT_NEAR(end, made.objective.value, 1e-9 * end);
  }
}

TEST(Rewrites, PiecesOfATaskKeepItsPinAndShareItsTime) {
  // The second of two layers becomes two pieces, with a quarter and three quarters of its operations.
  Model whole{chain({{100, 10}, {100, 10}}, /*unit=*/1)};
  whole.graph.steps[2].flops = 4e12;
  Model pieces{chain({{100, 10}, {25, 10}, {75, 10}}, /*unit=*/1)};
  pieces.graph.steps[2].flops = 1e12;
  pieces.graph.steps[3].flops = 3e12;
  Origins origins;
  for (const unsigned origin : {0, 1, 2, 2, 3}) {
    origins.add({TaskId{origin}});
  }
  const PlanRequest request = resolve(
      whole, {.devices = {device("sim:0"), {.device = "sim:1", .times = {{"op2", 8.0}}}}, .pin = {{"op2", "sim:1"}}});

  const Plan made = plan(carry_over(request, {pieces, origins}));
  ASSERT_EQ(made.nodes.size(), 3);
  EXPECT_EQ(made.stages.back().device, "sim:1");
  EXPECT_GE(made.stages.back().nodes.size(), 2);
  EXPECT_NEAR(made.nodes[1].time, 2, 1e-3);  // Each piece also pays for a call of its own.
  EXPECT_NEAR(made.nodes[2].time, 6, 1e-3);
}

}  // namespace
}  // namespace cleave::test
