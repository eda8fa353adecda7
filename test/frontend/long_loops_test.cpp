// Loops that edit a container at each trip.

#include "api/planning.h"
#include "helpers/modules.h"

namespace cleave::test {
namespace {

constexpr std::int64_t kRowWidth = 64;

/// The body of a loop over `i`, in which `y` is a new tensor. The method has the list `out` and the dict `table`.
constexpr std::array kBodies{
    "out.append(y)",
    "out += [y]",
    "out.extend([y, y + 1])",
    "out.insert(0, y)",
    "out = out + [y]",
    "out = [y] + out",
    "out = list(out)\n    out.append(y)",
    "out.append(y + out[-1])",
    "out.append(y)\n    out[i // 2] = y * 2",
    "out += [y, y * 2]\n    out.pop(0)",
    "out += [y, y * 2]\n    del out[-2]",
    "out.append(y)\n    if i % 8 == 7:\n      out.clear()\n      out.append(y * 2)",
    "if i % 2 == 0:\n      out.append(y * 2)",
    "if i % 3 == 0:\n      out += [y * 2]\n    else:\n      out.insert(1, out[-1] + y)",
    "for j in range(2):\n      out += [y + j]",
    "table[i] = y",
    "table[i] = y\n    table[i // 2] = y * 2",
    "table[i] = y\n    table[-i - 1] = y * 2\n    del table[i]",
    "if i % 2 == 0:\n      table[i] = y * 2",
    "pair = (pair[0], y + pair[1])\n    pair[0].append(y)",
    "rows.append([y])\n    rows[i // 2].append(y * 2)",
};

Module loop_with(const std::string& body) {
  return script(R"(
def forward(self, x: Tensor):
  out = [x[0] + 1]
  table = {-1000: x[0] + 2}
  pair = ([x[0] + 3], x[0] + 4)
  rows = [[x[0] + 5]]
  for i in range(x.size(0)):
    y = torch.tanh(x[i])
    )" + body + R"(
  last = x.repeat(2, 1).sum()
  return last + len(out) + len(table) + len(pair[0]) + len(rows)
)");
}

/// The values and the uses that sizing records.
std::size_t records_for(const Module& module, std::int64_t trips) {
  const Analysis analysis = analyze_methods(module, {"forward"});
  const TaskGraph graph = size_values(analysis, {{module._ivalue(), normal({trips, kRowWidth})}}).graph;
  std::size_t records = graph.values.size();
  for (const Step& step : graph.steps) {
    records += step.uses.size();
  }
  return records;
}

TEST(LongLoops, AreRecordedInSpaceLinearInTheirTrips) {
  for (const char* body : kBodies) {
    const Module module = loop_with(body);
    EXPECT_LE(records_for(module, 240), 5 * records_for(module, 60)) << body;
  }
}

TEST(LongLoops, PlanThePeakThatTheSimulatorMeasures) {
  constexpr std::int64_t kRowBytes = kRowWidth * 4;
  for (const std::string body : kBodies) {
    // The peak comes after the loop, or in the middle of it.
    for (const char* spike : {"", "\n    z = y.repeat(1000 if i == 21 else 1).sum()\n    pair = (pair[0], y + z)"}) {
      SCOPED_TRACE(body + spike);
      const Module module = loop_with(body + spike);
      const Inputs example{normal({40, kRowWidth})};
      const Plan result = plan(module, example, on_sims(1));
      const std::int64_t before = sim::allocated_bytes(0);
      EXPECT_TRUE(stays_within(module, result, example));
      const Plan::Device& device = result.devices[0];
      // The plan keeps a few rows for longer than the executor does, however many trips there are.
      EXPECT_LE(device.peak_bytes - device.workspace_bytes, sim::peak_bytes(0) - before + (4 * kRowBytes));
    }
  }
}

TEST(LongLoops, AnUntakenBranchLeavesContainersAsTheyWere) {
  // Each size below would be another if an edit in the branch were left in place, or undone in the wrong place.
  for (const char* edit : {
           "out.append(y)",
           "out.insert(-1, y)",
           "out += out",
           "out[1] = y",
           "out.pop(0)\n    out.insert(5, y)",
           "out.reverse()",
           "out.clear()\n    out.pop()",
           "out[1].resize_([7])",
           "table[1] = y",
           "table[7] = y",
           "table.pop(0)\n    table[0] = y",
           "table.clear()",
           "digits.append(7)",
           "digits[0] = 7\n    digits.sort(reverse=True)",
           "out.remove(out[1])",
           "if bool(len(out)):\n      out.append(y)\n    else:\n      out.pop()\n      out.append(y + 1)",
       }) {
    const Module module = script(std::string(R"(
def forward(self, x: Tensor, flag: bool):
  out = [x[:1] + 1, x[:2] + 1, x[:3] + 1]
  table = {0: x[:4] + 1, 1: x[:5] + 1}
  digits = [x.size(0) - 9, x.size(0) - 8]
  if flag:
    y = x * 2
    )") + edit + R"(
  count = 0
  for digit in digits:
    count = 10 * count + digit
  for each in out + table.values():
    count = 10 * count + each.size(0)
  return x[:1].repeat(count)
)");
    const Plan result = plan(module, {normal({9}), false}, on_sims(1));
    EXPECT_EQ(result.nodes.back().output_bytes, 112345 * 4) << edit;
  }
}

}  // namespace
}  // namespace cleave::test
