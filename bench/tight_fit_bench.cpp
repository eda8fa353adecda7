// Plans random models on devices that are 1% larger than a known placement needs, and counts those that get a plan.
//
// usage: tight_fit_bench [MODELS [FIRST_SEED]]

#include <algorithm>
#include <chrono>
#include <iostream>

#include "helpers/tight_models.h"
#include "partition/strategy.h"
#include "support/fail.h"

int main(int argc, char** argv) try {
  using namespace cleave;
  const unsigned count = argc > 1 ? std::stoul(argv[1]) : 1000;
  const unsigned first = argc > 2 ? std::stoul(argv[2]) : 0;
  std::vector<std::size_t> stages;
  std::vector<double> seconds;
  for (unsigned seed = first; seed < first + count; ++seed) {
    const auto [graph, devices] = test::tight_model(seed);
    const auto start = std::chrono::steady_clock::now();
    try {
      const Placement placement = place(graph, devices, "auto", {}).placement;
      const std::vector<Stage> cut = cut_into_stages(graph, placement);
      verify(graph, devices, placement, cut, exact_memory(graph, devices, placement).memory);
      stages.push_back(cut.size());
    } catch (const NoPlacement& error) {
      std::cout << fmt::format("seed {}: {}\n", seed, std::string_view(error.what()).substr(0, 100));
    }
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(stages);
  std::ranges::sort(seconds);
  std::cout << fmt::format("{} of {} planned; stages: median {}, most {}; seconds: median {:.2f}, most {:.2f}\n",
                           stages.size(), count, stages.at(stages.size() / 2), stages.back(), seconds[count / 2],
                           seconds.back());
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
