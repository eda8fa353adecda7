// Times single requests that a pipeline joins into batches, beside whole batches. bench/batching.py runs it.
//
//   batching_bench SPLIT.pt SECONDS_IN_A_TURN
//
// It prints the ratio of the two throughputs, the mean batch, the rows a second with batching and without, and a lone
// request's latency with batching on over that with it off. Each is the median of turns that the candidates take.

#include <ATen/ops/ones_like.h>
#include <cleave/cleave.h>

#include <algorithm>
#include <atomic>
#include <iostream>
#include <thread>

#include "frontend/example_json.h"

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr int kClients = 64;
constexpr int kTurns = 7;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// Each client sends a request, waits for its answer, and sends the next.
double rows_per_second(cleave::Pipeline& pipeline, const cleave::Inputs& request, int clients, Seconds time) {
  std::atomic<std::int64_t> answers = 0;
  const Clock::time_point start = Clock::now();
  {
    std::vector<std::jthread> threads(clients);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (; Clock::now() - start < time; ++answers) {
          pipeline.submit(request).get();
        }
      });
    }
  }
  return static_cast<double>(answers * request[0].toTensor().size(0)) / Seconds(Clock::now() - start).count();
}

double latency(cleave::Pipeline& pipeline, const cleave::Inputs& request) {
  const Clock::time_point start = Clock::now();
  pipeline.submit(request).get();
  return Seconds(Clock::now() - start).count();
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3) {
    std::cerr << "usage: batching_bench SPLIT.pt SECONDS_IN_A_TURN\n";
    return 2;
  }
  const torch::jit::Module split = cleave::load(arguments[1]);
  const Seconds turn(std::stod(arguments[2]));
  cleave::Inputs whole;
  cleave::Inputs single;
  const cleave::Plan plan = cleave::plan_of(split).value_or(cleave::Plan());
  for (const c10::IValue& input : cleave::stand_in_example(plan.examples.at(0).arguments)) {
    single.emplace_back(whole.emplace_back(at::ones_like(input.toTensor())).toTensor().narrow(0, 0, 1).clone());
  }
  const std::int64_t rows = whole[0].toTensor().size(0);
  cleave::Pipeline plain(split);
  cleave::Pipeline batching(split, {.max_batch = rows, .max_delay = 0.002});
  rows_per_second(batching, single, kClients, turn / 2);
  rows_per_second(plain, whole, 2, turn / 2);

  std::vector<double> ratios;
  std::vector<double> batched;
  for (int at = 0; at < kTurns; ++at) {
    batched.push_back(rows_per_second(batching, single, kClients, turn));
    ratios.push_back(batched.back() / rows_per_second(plain, whole, kClients / static_cast<int>(rows), turn));
  }
  const double unbatched = rows_per_second(plain, single, kClients, turn);
  std::int64_t all_rows = 0;
  std::int64_t batches = 0;
  for (const auto& [size, started] : batching.queue_counters().batches) {
    all_rows += size * started;
    batches += started;
  }
  std::vector<double> slowdowns;
  for (const Clock::time_point start = Clock::now(); Clock::now() - start < 2 * turn;) {
    const double first = latency(batching, single);
    const double others = latency(plain, single) + latency(plain, single);
    slowdowns.push_back((first + latency(batching, single)) / others);
  }
  std::cout << median(ratios) << " " << static_cast<double>(all_rows) / static_cast<double>(batches) << " "
            << median(batched) << " " << unbatched << " " << median(slowdowns) << "\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
