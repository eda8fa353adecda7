#include "helpers/forced_cuts.h"

#include <random>

#include "api/planning.h"
#include "graph/placement.h"
#include "shard/choose.h"
#include "shard/planned.h"
#include "shard/run_finder.h"
#include "shard/shards.h"
#include "shard/weight_uses.h"

namespace cleave::test {
namespace {

/// A module's `forward`, analysed and sized after some cuts.
struct Sized {
  Sized(const Module& module, const Inputs& example, const Plan::Cuts& cuts = {})
      : examples(bind_examples(module, {{"forward", example}})), analysis(analyze_methods(module, {"forward"})) {
    shard::cut_as_planned(analysis, cuts, /*with_data=*/true);
    graph = size_values(analysis, examples.largest).graph;
  }

  Examples examples;
  Analysis analysis;
  TaskGraph graph;
};

std::optional<Plan::Chunking> chunking_of(const shard::RunFinder& finder, const shard::RunFinder::Spread& spread,
                                          const std::optional<shard::RunFinder::Found>& found, std::mt19937& random) {
  if (!found || found->run.extent().known() < 2) {
    return std::nullopt;
  }
  const std::int64_t extent = found->run.extent().known();
  const std::int64_t length =
      1 +
      static_cast<std::int64_t>(random() % (random() % 2 == 0 ? extent - 1 : std::min<std::int64_t>(extent - 1, 3)));
  Plan::Chunking chunking{"any", "same sums", (extent + length - 1) / length, length, random() % 2 == 0};
  if (chunking.pieces <= 4 && random() % 3 == 0) {
    chunking.length = 0;
  }
  for (const std::size_t item : found->members) {
    chunking.nodes.push_back(finder.describe(spread, *found, item));
  }
  return chunking;
}

}  // namespace

std::vector<Plan::Chunking> whole_runs(const Module& module, const Inputs& example, unsigned seed) {
  std::mt19937 random(seed);
  const Sized sized(module, example);
  const MethodAnalysis& method = sized.analysis.methods[0];
  const shard::Timeline timeline(sized.analysis, method, sized.graph);
  const shard::RunFinder finder(sized.analysis, method, sized.graph,
                                example_values(sized.analysis, sized.examples.largest), timeline, DeviceSet().set());
  std::vector<std::size_t> operators = timeline.order;
  std::erase_if(operators, [&](std::size_t item) {
    return sized.graph.tasks[timeline.items[item].task].kind != TaskKind::kCompute;
  });
  std::vector<Plan::Chunking> runs;
  if (!finder.has_rule(operators.back())) {
    return runs;
  }
  const std::size_t last = timeline.order.size() - 2;
  for (const shard::RunFinder::Spread& spread : finder.spreads(operators.back(), 1, last)) {
    const auto found = finder.find(spread, operators.back(), 1, last, last);
    if (std::optional<Plan::Chunking> run = chunking_of(finder, spread, found, random);
        run && found && found->item_of_step == operators) {
      runs.push_back(*std::move(run));
    }
  }
  return runs;
}

std::vector<Plan::Sharding> all_shardings(const Module& module, unsigned seed) {
  std::mt19937 random(seed);
  const Analysis analysis = analyze_methods(module, {"forward"});
  const IdVector<WeightId, at::Tensor> tensors = shard::weight_tensors(analysis);
  const IdVector<WeightId, std::string> names = weight_names(analysis.graph);
  std::vector<Plan::Sharding> shardings;
  for (const WeightId id : tensors.ids()) {
    for (std::int64_t dim = 0; tensors[id].defined() && dim < tensors[id].dim(); ++dim) {
      if (tensors[id].size(dim) > 1 && shard::find_uses(analysis.methods[0], tensors[id], dim).obstacle == nullptr) {
        shardings.push_back(
            {names[id], dim,
             2 + static_cast<std::int64_t>(random() % std::min<std::int64_t>(tensors[id].size(dim) - 1, 4))});
      }
    }
  }
  return shardings;
}

Plan::Cuts random_cuts(const Module& module, const Inputs& example, unsigned seed) {
  std::mt19937 random(seed);
  const Sized whole(module, example);
  IdVector<WeightId, std::int64_t> pieces(whole.graph.weights.size());
  std::ranges::generate(pieces, [&] { return 1 + (random() % 3); });
  Plan::Cuts cuts{.shards = shard::choose_shards(whole.analysis, whole.graph, pieces, /*may_split_sums=*/true).shards};

  const Sized sized(module, example, cuts);
  const MethodAnalysis& method = sized.analysis.methods[0];
  const ExampleValues values = example_values(sized.analysis, sized.examples.largest);
  for (const shard::Timeline& timeline : shard::timelines_of(sized.analysis, method, sized.graph)) {
    const shard::RunFinder finder(sized.analysis, method, sized.graph, values, timeline, DeviceSet().set());
    const std::size_t bound = timeline.order.size() - 2;
    for (std::size_t first = 1, item = 1; item <= bound; ++item) {
      const auto spreads = finder.has_rule(item) && random() % 3 > 0 ? finder.spreads(item, first, bound)
                                                                     : std::vector<shard::RunFinder::Spread>();
      if (spreads.empty()) {
        continue;
      }
      const shard::RunFinder::Spread& spread = spreads[random() % spreads.size()];
      const auto found = finder.find(spread, item, first, item + (random() % (bound + 1 - item)), bound);
      if (std::optional<Plan::Chunking> run = chunking_of(finder, spread, found, random); run && found) {
        cuts.chunks.push_back(*std::move(run));
        item = found->members.back();
        first = item + 1;
      }
    }
  }
  return cuts;
}

}  // namespace cleave::test
