#include "support/files.h"

#include <torch/csrc/jit/serialization/import.h>

#include "frontend/config.h"
#include "frontend/inputs.h"
#include "helpers/errors.h"
#include "helpers/modules.h"
#include "ir/values.h"

namespace cleave::test {
namespace {

namespace fs = std::filesystem;

Module module_to_save() {
  return script("def forward(self, x: Tensor):\n  return torch.relu(x @ self.a) @ self.b\n",
                {{"a", normal({64, 64}, 1)}, {"b", normal({64, 64}, 2)}, {"note", "sim:1"}});
}

Plan two_stages(const std::string& first, const std::string& second) {
  return plan(module_to_save(), {normal({1, 64})}, {.devices = {device(first, "24KiB"), device(second, "24KiB")}});
}

TEST(Files, AnUnfinishedFileLeavesTheOldOneAndNothingElse) {
  const Scratch folder;
  write_file(folder / "out", "old");
  AtomicFile(folder / "out").write("new", 3);
  EXPECT_EQ(read_start(folder / "out", "file", 9), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder / "."), fs::directory_iterator()), 1);
  EXPECT_TRUE(fails_with([&] { write_file(folder / "no/out", "x"); }, {"no/out", "No such file"}));
}

TEST(Files, APlainLoadLandsOnThePlannedDevices) {
  const Scratch folder;
  const Plan made = two_stages("sim:3", "sim:11");
  save(module_to_save(), folder / "planned.pt", made);
  save(cleave::apply(module_to_save(), made), folder / "applied.pt");
  for (const char* name : {"planned.pt", "applied.pt"}) {
    const Module loaded = torch::jit::load(folder / name);
    EXPECT_EQ(loaded.attr("a").toTensor().device().str(), "sim:3");
    EXPECT_EQ(loaded.attr("b").toTensor().device().str(), "sim:11");
    EXPECT_EQ(plan_of(loaded), made);
    EXPECT_TRUE(behaves_alike(module_to_save(), loaded, {{normal({5, 64})}}));
  }
}

TEST(Files, AreWrittenForDevicesThatAreAbsent) {
  const Scratch folder;
  const Plan made = two_stages("cuda:100", "cuda:101");
  EXPECT_TRUE(fails_with([&] { cleave::apply(module_to_save(), made); }, {"cuda:100", "this machine lacks"}));
  save(module_to_save(), folder / "split.pt", made);
  EXPECT_TRUE(fails_with([&] { load(folder / "split.pt"); }, {"split.pt", "map location cpu"}));
  EXPECT_TRUE(behaves_alike(module_to_save(), load(folder / "split.pt", c10::kCPU), {{normal({5, 64})}}));
}

TEST(PlanJson, ReadsBackWhatItWrote) {
  Plan made = two_stages("sim:0", "sim:1");
  EXPECT_EQ(made.to_json(), two_stages("sim:0", "sim:1").to_json());
  made.devices[0].name = "a \"quoted\"\n\x1b name";
  EXPECT_EQ(Plan::from_json(made.to_json()), made);
}

TEST(PlanJson, SaysWhereItIsWrong) {
  EXPECT_TRUE(fails_with([] { return Plan::from_json("{"); }, {"not valid JSON", "line 1"}));
  EXPECT_TRUE(fails_with([] { return Plan::from_json(R"({"format": 2})"); }, {"format 2", "upgrade"}));
  EXPECT_TRUE(fails_with([] { return Plan::from_json(R"({"format": 1, "fingerprint": 3})"); },
                         {"plan.fingerprint must be a string"}));
  Plan edited = two_stages("sim:0", "sim:1");
  edited.stages[0].nodes[0] = "aten::matmull";
  EXPECT_TRUE(fails_with([&] { cleave::apply(module_to_save(), edited); }, {"no node of the model", "aten::matmul,"}));
}

TEST(ConfigJson, ReadsDevicesAndMethods) {
  const Config config = parse_config(R"({
    "devices": [{"device": "cuda:0", "name": "gpu", "memory": "8GiB", "reserve": 1e3}, "sim:1=2KiB"],
    "methods": {"encode": {"input": ["2x3:int64"]}}, "move_random_ops": true})");
  EXPECT_EQ(config.devices[0].memory, 8LL << 30);
  EXPECT_EQ(config.devices[0].reserve, 1000);
  EXPECT_EQ(config.devices[1].memory, 2048);
  EXPECT_EQ(describe(config.methods.at(0).example.at(0)), "int64[2, 3]");
  EXPECT_TRUE(config.move_random_ops);
  EXPECT_TRUE(fails_with([] { parse_config(R"({"devices": [{"device": "cpu", "memroy": 1}]})"); },
                         {"config.devices[0]", "'memroy'", "'memory'"}));
}

TEST(Inputs, AreMadeFromShapes) {
  EXPECT_EQ(describe(c10::ivalue::Tuple::create(make_inputs({"1x3", "2X4:Float16", "(2, 5):long", "[]"}))),
            "(float32[1, 3], float16[2, 4], int64[2, 5], float32[])");
  EXPECT_TRUE(fails_with([] { make_inputs({"1x-3"}); }, {"'1x-3' is not a shape"}));
  EXPECT_TRUE(fails_with([] { make_inputs({"1x3:flaot"}); }, {"unknown dtype 'flaot'"}));
  EXPECT_TRUE(fails_with([] { make_inputs({"99999999999x99999999999"}); }, {"too large"}));
}

}  // namespace
}  // namespace cleave::test
