// Groups a graph from standard input, and prints the number of supported groups and the seconds that it took.
// Each line is a node: 0 (unsupported), 1 (supported) or 2 (either), then the numbers of the nodes that it reads.

#include <algorithm>
#include <chrono>
#include <iostream>
#include <sstream>
#include <string>

#include "partition/grouping.h"

int main() try {
  using namespace cleave;
  constexpr int kRepeats = 9;

  TaskGraph graph;
  IdVector<TaskId, Support> support;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::uint32_t number = 0;
    words >> number;
    support.add(static_cast<Support>(number));
    Task task;
    while (words >> number) {
      task.after.push_back(static_cast<TaskId>(number));
    }
    graph.top_level.push_back(graph.tasks.add(std::move(task)));
  }

  std::vector<double> seconds;
  std::ptrdiff_t count = 0;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    count = std::ranges::count_if(group_supported(graph, support, {{graph.top_level, false}}), &Group::supported);
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(seconds);
  std::cout << count << " " << seconds[kRepeats / 2] << "\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
