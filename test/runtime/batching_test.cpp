#include <ATen/ATen.h>
#include <cleave/pipeline.h>
#include <cleave/sim.h>

#include <random>
#include <thread>

#include "helpers/errors.h"
#include "helpers/random_program.h"

namespace cleave::test {
namespace {

/// What a pipeline with `max_batch` says against a method of x [4, 6, 8], ids [4, 6] and shared [8]. Empty if nothing,
/// and then each row alone must indeed give its row of the batch's result.
std::string objection_to(const std::string& body) {
  const Module module = script("def forward(self, x, ids, shared):\n  " + body, {{"weight", normal({8, 8}, 1)}});
  const Inputs example{normal({4, 6, 8}), at::arange(24).view({4, 6}).mul(5).remainder(6), normal({8}, 2)};
  try {
    const Pipeline pipeline(split(module, example, on_sims(1)), {.max_batch = 4});
  } catch (const Error& error) {
    return error.what();
  }
  const at::Tensor whole = module.get_method("forward")(example).toTensor();
  for (std::int64_t row = 0; row < 4; ++row) {
    const Inputs alone{example[0].toTensor().narrow(0, row, 1), example[1].toTensor().narrow(0, row, 1), example[2]};
    EXPECT_TRUE(whole.narrow(0, row, 1).allclose(module.get_method("forward")(alone).toTensor(), 1e-4, 1e-4)) << body;
  }
  return "";
}

TEST(Rows, AreProvedApartThroughViewsSizesLookupsAndControlFlow) {
  for (const char* body : {
           "return torch.softmax(x.matmul(self.weight) * shared, -1).mean(1)",
           "return x.view(-1, 8).mm(self.weight).view(x.size(0), 6, -1)",
           "y = x.transpose(0, 1).reshape(6, x.size(0) * 2, 4).relu()\n  return y.view(6, -1, 8).transpose(0, 1)",
           "return torch.cat([shared.expand(x.size(0), 1, 8), x, torch.zeros(x.size(0), 2, 8)], 1)",
           "return torch.embedding(self.weight, ids) + self.weight[ids]",
           "return x[torch.arange(x.size(0)), ids[:, 0]]",
           "return x.gather(1, ids.unsqueeze(2)).sort(1)[0].roll(1, 1).flip(1)",
           "y = x.clone()\n  y[:, 0] = x[:, 1] + shared\n  return y[: x.size(0)]",
           "for i in range(x.size(1)):\n    x = x + x.bmm(x.transpose(1, 2)).tanh().bmm(x) / 8\n  return x",
           "assert x.size(0) <= 64\n  return x if x.size(0) == ids.size(0) and x.numel() > 0 else -x",
           "return abs(x).sum(1) + (x > 0).sum(1) + (x > 0).any(1)",
           "return torch.stack(x.unbind(1)[1:], 2).flatten(1)",
       }) {
    EXPECT_EQ(objection_to(body), "") << body;
  }
}

TEST(Rows, WhatMayMixThemOrCountThemIsNamed) {
  for (const auto& [body, words] : std::initializer_list<std::pair<const char*, const char*>>{
           {"return x - x.mean(0)", "aten::mean"},
           {"return x - x.mean(0, True).expand_as(x)", "aten::mean"},
           {"return torch.softmax(x, 0)", "aten::softmax"},
           {"return x.cumsum(0)", "aten::cumsum"},
           {"return x.flip(0)", "aten::flip"},
           {"return x.roll(1)", "aten::roll"},
           {"return x + x[0]", "aten::select"},
           {"return x + x[:1]", "aten::slice"},
           {"return x[:8]", "aten::slice"},
           {"return x / x.size(0)", "aten::div"},
           {"return x * (1.0 / x.size(0))", "aten::div"},
           {"return x + torch.arange(x.size(0)).view(-1, 1, 1)", "aten::add"},
           {"return x + self.weight[: x.size(0)].unsqueeze(1)", "aten::slice"},
           {"return self.weight[torch.arange(x.size(0))]", "aten::index"},
           {"return x.view(6, -1, 8).transpose(0, 1)", "aten::view"},
           {"return x.transpose(0, 1).reshape(-1, 6, 8)", "aten::reshape"},
           {"y = x.flatten(1)\n  return y.mm(y.t()).mm(y)", "aten::mm"},
           {"return x[ids[:, 0] % 1]", "aten::index"},
           {"return x if x.size(0) < 10 else -x", "aten::lt"},
           {"return x if x.size(0) > 1 else -x", "aten::gt"},
           {"return x if x.size(0) % 2 == 0 else -x", "aten::remainder"},
           {"return x[:, : min(x.size(0), 3)]", "prim::min"},
           {"return x if bool(x.sum() > 0) else -x", "aten::sum"},
           {"return x * float(x.flatten(1)[:, 0].max())", "aten::max"},
           {"return x if bool(shared.sum() > 0) else -x", "aten::Bool"},
           {"return x - x.mean(0) if x.is_cpu else x", "prim::is_cpu"},
           {"return x - x.mean(0) if x.device.type == 'cpu' else x", "prim::type"},
           {"return x if x[:, :2].is_contiguous() else -x", "aten::is_contiguous"},
           {"return x / torch._shape_as_tensor(x).float()[0]", "aten::_shape_as_tensor"},
           {"return x[: 2 * x.size(0) - 3]", "aten::slice"},
           {"return x / abs(x).max()", "aten::max"},
           {"n = x.size(0)\n  return x.view(n * 2, 24)[torch.arange(n).unsqueeze(1).expand(n, 2).reshape(-1)].view(n, "
            "-1)",
            "aten::index"},
           {"assert x.size(0) % 2 == 0\n  return x + 1", "aten::remainder"},
           {"return x * float(shared[0])", "aten::Float"},
           {"return x[x[:, 0, 0] > -9]", "aten::index"},
           {"for i in range(x.size(0)):\n    x = x + 1\n  return x", "for a loop"},
           {"return x[:, 0, 0].squeeze()", "aten::squeeze"},
           {"return x.transpose(0, 1)", "first dimension"},
           {"return x + torch.rand_like(x)", "draws random numbers"},
       }) {
    EXPECT_NE(objection_to(body).find(words), std::string::npos) << body << ": " << objection_to(body);
  }
}

/// A lookup on one device, which raises for an id of 10 or more, and a product on another.
struct Served {
  Module module = script(
      "def forward(self, ids, scale):\n  return torch.embedding(self.table, ids).matmul(self.weight).sum(1) * scale",
      {{"table", normal({10, 16}, 1)}, {"weight", normal({16, 16}, 2)}});
  Inputs example{at::zeros({8, 12}, at::kLong), at::ones({16})};
  Plan planned = plan(module, example, config());

  static Config config() {
    Config config = on_sims(2);
    config.pin = {{"aten::embedding", "sim:0"}, {"aten::matmul", "sim:1"}};
    config.in_flight = 3;
    return config;
  }
};

TEST(Batching, MixedRequestsEachGetTheirOwnAnswerOrErrorWithinThePlan) {
  const Served served;
  const std::array before{sim::allocated_bytes(0), sim::allocated_bytes(1)};
  Pipeline pipeline(cleave::apply(served.module, served.planned), {.in_flight = 3, .max_batch = 8, .max_delay = 1e-4});
  sim::reset_peaks();
  std::array<std::atomic<int>, 4> outcomes{};  // Answered, raised, expired and cancelled.
  const auto run_client = [&](unsigned seed) {
    std::mt19937 random(seed);
    const auto between = [&](std::int64_t low, std::int64_t high) {
      return std::uniform_int_distribution(low, high)(random);
    };
    for (int count = 0; count < 100; ++count) {
      const at::Tensor ids =
          normal({between(1, 3), 4 * between(1, 2)}, random()).mul(100).abs().to(at::kLong).remainder(10);
      const bool raises = random() % 20 == 0;
      const Inputs inputs{ids + (raises ? 10 : 0), at::full({16}, between(1, 2), at::kFloat)};
      std::stop_source stop;
      RequestOptions options{.stop = stop.get_token()};
      if (random() % 10 == 0) {
        options.deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(random() % 300);
      }
      std::future<c10::IValue> future = pipeline.submit(inputs, options);
      if (random() % 10 == 0) {
        stop.request_stop();
      }
      try {
        const at::Tensor result = future.get().toTensor();
        EXPECT_TRUE(!raises && result.allclose(served.module.get_method("forward")(inputs).toTensor(), 1e-4, 1e-4))
            << "seed " << seed;
        EXPECT_EQ(result.storage().nbytes(), result.nbytes());
        ++outcomes[0];
      } catch (const DeadlineExceeded&) {
        EXPECT_TRUE(options.deadline);
        ++outcomes[2];
      } catch (const Cancelled&) {
        EXPECT_TRUE(stop.stop_requested());
        ++outcomes[3];
      } catch (const std::exception& error) {
        EXPECT_TRUE(raises) << "seed " << seed << ": " << error.what();
        ++outcomes[1];
      }
    }
  };
  // Each seed is a hundred requests, and 32 clients share the seeds.
  const std::vector<unsigned> all = c10::fmap(seeds(64), [](unsigned seed) { return seed; });
  std::atomic<std::size_t> next = 0;
  std::vector<std::jthread> clients(32);
  for (std::jthread& client : clients) {
    client = std::jthread([&] {
      for (std::size_t at = next++; at < all.size(); at = next++) {
        run_client(all[at]);
      }
    });
  }
  clients.clear();
  pipeline.close();
  for (std::size_t at = 0; at < outcomes.size(); ++at) {
    RecordProperty(std::array{"answered", "raised", "expired", "cancelled"}.at(at), outcomes.at(at));
    EXPECT_GT(outcomes.at(at), 0);
  }
  const std::int64_t largest = pipeline.queue_counters().batches.rbegin()->first;
  EXPECT_TRUE(largest > 3 && largest <= 8) << largest;
  for (const int device : {0, 1}) {
    EXPECT_LE(sim::peak_bytes(device) - before.at(device), served.planned.devices[device].peak_bytes);
  }
}

/// Calls `work` while the pipeline's first request is held up in its callback, so that no other can be answered.
void while_held_up(Pipeline& pipeline, const Inputs& inputs, const std::function<void()>& work) {
  std::promise<void> is_held;
  std::promise<void> may_go;
  const auto hold = [&](const c10::IValue& /*result*/, const std::exception_ptr& /*error*/) {
    is_held.set_value();
    may_go.get_future().wait();
  };
  std::future<c10::IValue> first = pipeline.submit(inputs, {.on_done = hold});
  is_held.get_future().wait();
  work();
  may_go.set_value();
  first.get();
}

TEST(Batching, ABatchKeepsToThePlansSizesAndToEqualSharedArguments) {
  const Served served;
  Pipeline pipeline(cleave::apply(served.module, served.planned), {.in_flight = 1, .max_batch = 64});
  EXPECT_EQ(pipeline.max_batch(), 8);
  while_held_up(pipeline, served.example, [&] {
    const auto submit = [&](int count, std::int64_t length, float scale) {
      for (int made = 0; made < count; ++made) {
        pipeline.submit({at::zeros({1, length}, at::kLong), at::full({16}, scale)});
      }
    };
    submit(1, 12, 1);  // It starts at once.
    submit(11, 12, 1);
    submit(5, 12, 2);
    submit(2, 13, 1);  // Longer than the plan's example.
  });
  pipeline.close();
  EXPECT_EQ(pipeline.queue_counters().batches, (std::map<std::int64_t, std::int64_t>{{1, 3}, {3, 1}, {5, 1}, {8, 2}}));
}

TEST(Requests, AFullPipelineTurnsThemAwayAndTheyCanExpireOrBeCancelled) {
  const Served served;
  Pipeline pipeline(cleave::apply(served.module, served.planned), {.in_flight = 1});
  while_held_up(pipeline, served.example, [&] {
    std::stop_source stop;
    std::optional<std::future<c10::IValue>> taken = pipeline.try_submit(served.example, {.stop = stop.get_token()});
    EXPECT_FALSE(pipeline.try_submit(served.example));
    const auto soon = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
    EXPECT_THROW(pipeline.submit(served.example, {.deadline = soon}).get(), DeadlineExceeded);
    stop.request_stop();
    EXPECT_THROW(std::move(taken).value_or(std::future<c10::IValue>()).get(), Cancelled);
    EXPECT_THROW(pipeline.submit(served.example, {.stop = stop.get_token()}).get(), Cancelled);
  });
}

TEST(Requests, ACallbackMaySubmitMoreThanThereIsRoomForAndItsErrorGoesToTheFuture) {
  const Served served;
  Pipeline pipeline(cleave::apply(served.module, served.planned), {.in_flight = 1});
  std::vector<std::future<c10::IValue>> later;
  const auto submit_more = [&](const c10::IValue& result, const std::exception_ptr& error) {
    EXPECT_TRUE(!error && result.isTensor());
    std::generate_n(std::back_inserter(later), 5, [&] { return pipeline.submit(served.example); });
    throw std::out_of_range("from the callback");
  };
  EXPECT_THROW(pipeline.submit(served.example, {.on_done = submit_more}).get(), std::out_of_range);
  for (std::future<c10::IValue>& each : later) {
    EXPECT_TRUE(same(served.module.get_method("forward")(served.example), each.get()));
  }
}

}  // namespace
}  // namespace cleave::test
