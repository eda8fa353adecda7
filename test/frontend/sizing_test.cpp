#include <ATen/ops/ones.h>

#include "frontend/sizing/probe.h"
#include "helpers/errors.h"
#include "helpers/modules.h"
#include "ir/values.h"

namespace cleave::test {
namespace {

Module one_line(const std::string& expression) {
  return script("def forward(self, x: Tensor, w: Tensor):\n  return " + expression + "\n");
}

TEST(Sizing, ShapesAloneGiveWhatTheKernelsGive) {
  const at::Tensor image = normal({2, 4, 6, 6});
  const at::Tensor filters = normal({4, 4, 3, 3});
  for (const char* expression : {
           "torch.conv2d(x, w, None, 2, 1)",
           "torch.conv2d(x.contiguous(memory_format=2), w, None, 1, 2, 2)",
           "torch.conv_transpose2d(x, w, None, 2, 1, 1)",
           "torch.conv1d(x[0], w[:, :, 0, :].repeat(1, 2, 1)[:, :3], None, 1, 0, 1, 2)",
           "torch.batch_norm(x, None, None, w[:, 0, 0, 0], w[:, 1, 0, 0].abs(), False, 0.1, 1e-5, True)",
           "torch.layer_norm(x.transpose(1, 3), [4])",
           "torch.group_norm(x, 2)",
           "torch.relu(x.permute(0, 2, 3, 1))",
           "torch.where(x > 0, x[0, 0], x.double())",
           "torch.floor_divide(x.long(), torch.ones_like(x).long())",
           "torch.embedding(w.flatten(1), (x > 0).long())",
           "torch.embedding_bag(w.flatten(1), (x > 0).long().flatten(), torch.arange(0, 288, 8, device=x.device))[0]",
           "torch.scaled_dot_product_attention(x.transpose(1, 2), x.transpose(1, 2), x.transpose(1, 2))",
           "torch.scaled_dot_product_attention(x[0], x[0, :1], x[0, :1, :, :2])",
           "torch.roll(x, [1], [2])",
           "torch.adaptive_avg_pool2d(x, [4, 2])",
           "x[:, torch.arange(2, device=x.device)]",
       }) {
    SCOPED_TRACE(expression);
    Module module = one_line(expression);
    const at::Tensor expected = module.forward({image, filters}).toTensor();
    at::Tensor sized;
    observe([&] { sized = one_line(expression).forward({to_meta(image), to_meta(filters)}).toTensor(); });
    EXPECT_EQ(describe(sized), describe(expected));
    EXPECT_EQ(sized.strides(), expected.strides());
  }
}

TEST(Sizing, AllocatesNoActivations) {
  // 4 TiB of activations, of which three tensors are live at once.
  const Module module = one_line("torch.relu(torch.layer_norm(x.repeat(1024, 1024), [1048576])).abs().sum()");
  const Plan result = plan(module, {normal({1024, 1024}), normal({1})}, on_sims(1));
  EXPECT_EQ(result.sizing.method, "shapes");
  EXPECT_EQ(result.devices[0].peak_bytes - result.devices[0].workspace_bytes, 8LL << 40);
}

TEST(Sizing, BoundsWhatDependsOnData) {
  const Module module = one_line("torch.nonzero(x > 0)");
  const Plan result = plan(module, {at::ones({10, 10}).neg(), normal({1})}, on_sims(1));
  EXPECT_EQ(result.sizing, (Plan::Sizing{"upper_bound", {"aten::nonzero"}}));
  EXPECT_EQ(result.devices[0].peak_bytes, 100 + (100 * 2 * 8));  // The mask, and two indices for each element.
  EXPECT_TRUE(stays_within(module, result, {at::ones({10, 10}), normal({1})}));
}

TEST(Sizing, RunsTheExampleWhenDataSteers) {
  const Plan result = plan(one_line("torch.zeros([int(x.sum())])"), {at::ones({1000}), normal({1})}, on_sims(1));
  EXPECT_EQ(result.sizing, (Plan::Sizing{"example_run", {"aten::Int"}}));
  EXPECT_EQ(result.devices[0].peak_bytes, 4000 + 4);  // The input and its sum; then as many zeros.
}

TEST(Sizing, CountsAStorageOnce) {
  const at::Tensor table = normal({100, 10});
  const Module module = script("def forward(self, x: Tensor):\n  return x @ self.a @ self.tied.t() + self.row.sum()\n",
                               {{"a", table}, {"tied", table}, {"row", table[3]}, {"unused", normal({999})}});
  EXPECT_EQ(plan(module, {normal({1, 100})}, on_sims(1)).devices[0].weight_bytes, 4000);
}

TEST(Sizing, ReportsAnOperatorsTemporaries) {
  // A norm over a transposed tensor copies it first, and makes two numbers for each row.
  const Plan result = plan(one_line("torch.layer_norm(x.t(), [10])"), {normal({10, 100}), normal({1})}, on_sims(1));
  EXPECT_EQ(result.devices[0].workspace_bytes, 4000 + (2 * 100 * 4));
  EXPECT_EQ(result.devices[0].peak_bytes, 4000 + 4000 + result.devices[0].workspace_bytes);
}

TEST(Sizing, LeavesRoomForABranchThatOtherInputsTake) {
  const Module module = script(R"(
def forward(self, x: Tensor, wide: bool):
  y = torch.relu(x)
  if wide:
    y = torch.cat([y, y, y, y]).sum() + y
  if self.training:
    y = y.repeat(1000).sum() + y
  return y
)");
  const Plan result = plan(module, {normal({100}), false}, on_sims(1));
  EXPECT_EQ(result.devices[0].branch_bytes, (400 + 1600 + 4) - 800);
  EXPECT_TRUE(stays_within(module, result, {normal({100}), true}));
}

TEST(Sizing, RefusesALoopThatNeverEnds) {
  const Module module = script(R"(
def forward(self, x):
  trips = 0
  while trips >= 0:
    trips += 1
  return x + trips
)");
  EXPECT_TRUE(fails_with([&] { plan(module, {normal({1})}, on_sims(1)); }, {"prim::Loop", "may never end"}));
}

TEST(Sizing, NamesTheNodeThatRejectsTheExample) {
  const Module module = one_line("torch.conv2d(x, w)");
  EXPECT_TRUE(fails_with([&] { plan(module, {normal({1, 5, 8, 8}), normal({4, 4, 3, 3})}, on_sims(1)); },
                         {"float32[1, 5, 8, 8]", "aten::conv2d", "to have 4 channels"}));
  EXPECT_TRUE(
      fails_with([&] { plan(module, {normal({1, 4, 8, 8}).to(at::kDouble), normal({4, 4, 3, 3})}, on_sims(1)); },
                 {"float64[1, 4, 8, 8]", "aten::conv2d"}));
  EXPECT_TRUE(fails_with([&] { plan(module, {normal({1})}, on_sims(1)); }, {"takes (x: Tensor, w: Tensor)"}));
}

}  // namespace
}  // namespace cleave::test
