#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/add.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/zeros.h>
#include <cleave/sim.h>

#include "helpers/errors.h"
#include "helpers/modules.h"

namespace cleave::test {
namespace {

c10::Device sim_device(int index) {
  return c10::Device("sim:" + std::to_string(index));
}

TEST(Sim, CountsLiveAndPeakBytesForEachDevice) {
  sim::reset_peaks();
  {
    const at::Tensor a = at::zeros({100}, sim_device(15));
    const at::Tensor view = a.slice(0, 10);
    EXPECT_EQ(a.add(1).device().str(), "sim:15");
    EXPECT_EQ(sim::allocated_bytes(15), 400);
  }
  EXPECT_EQ(sim::allocated_bytes(15), 0);
  EXPECT_EQ(sim::peak_bytes(15), 800);
  EXPECT_EQ(sim::peak_bytes(14), 0);
}

TEST(Sim, RunsOutOfMemoryAtItsCap) {
  sim::set_memory(13, 400);
  const at::Tensor full = at::zeros({100}, sim_device(13));
  EXPECT_TRUE(fails_with<c10::OutOfMemoryError>([&] { return full.relu(); }, {"sim:13 is out of memory"}));
  EXPECT_EQ(sim::allocated_bytes(13), 400);
  sim::set_memory(13, std::nullopt);
  EXPECT_NO_THROW(full.relu());
}

TEST(Sim, RefusesTensorsFromTwoDevices) {
  const at::Tensor host = normal({4, 4});
  const at::Tensor first = host.to(sim_device(0));
  EXPECT_TRUE(fails_with<c10::Error>([&] { return first.add(host); }, {"same device", "sim:0", "cpu"}));
  EXPECT_TRUE(fails_with<c10::Error>([&] { return first.mm(host.to(sim_device(1))); }, {"same device", "sim:1"}));
  EXPECT_TRUE(same(host.mul(host.sum()), first.mul(host.sum())));  // CUDA takes a host scalar too.
  EXPECT_TRUE(fails_with<c10::Error>([&] { return host.to(sim_device(16)); }, {"no sim:16"}));
}

TEST(Sim, ViewsShareStorageAndResultsGrow) {
  const at::Tensor host = normal({4, 4});
  const at::Tensor on_sim = host.to(sim_device(0));
  host.t().select(0, 1).mul_(3);
  on_sim.t().select(0, 1).mul_(3);
  at::Tensor out = at::empty({0}, sim_device(0));
  at::add_out(out, on_sim, on_sim);
  EXPECT_TRUE(same(host.add(host), out));
  EXPECT_TRUE(same(host.index({host.gt(0)}), on_sim.index({on_sim.gt(0)})));
}

TEST(Sim, DrawsFromItsOwnGenerator) {
  const at::Tensor before = at::detail::getDefaultCPUGenerator().get_state();
  EXPECT_GT(at::rand({64}, sim_device(0)).std().item<double>(), 0.1);
  EXPECT_TRUE(same(before, at::detail::getDefaultCPUGenerator().get_state()));
}

}  // namespace
}  // namespace cleave::test
