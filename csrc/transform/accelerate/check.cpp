#include <algorithm>
#include <set>

#include "ir/values.h"
#include "plan/modules.h"
#include "support/fail.h"
#include "transform/accelerate/accelerate.h"

namespace cleave {
namespace {

class AccelerateRun {
 public:
  AccelerateRun(const MethodAnalysis& method, const std::map<std::string, std::string>& map, std::string main_device)
      : method_(method), map_(map), main_device_(std::move(main_device)) {}

  void check() {
    for (const jit::Value* argument : method_.program.graph->inputs()) {
      devices_[argument] = {main_device_};
    }
    for (const auto& [value, attribute] : method_.program.attributes) {
      const auto* const entry = attribute.value.isTensor() ? entry_for(map_, attribute.path) : nullptr;
      devices_[value] = entry == nullptr ? Places() : Places{computing_device(entry->second)};
    }
    visit(method_.program.graph->block());
  }

 private:
  /// The devices that a value may be on. Empty means that the value suits any device.
  using Places = std::set<std::string>;

  [[nodiscard]] std::string computing_device(const std::string& mapped) const {
    return mapped == "cpu" ? main_device_ : mapped;
  }

  void visit(const jit::Block* block) {
    for (const jit::Node* node : block->nodes()) {
      const auto effect = method_.effects.of.find(node);
      if (effect == method_.effects.of.end() || method_.effects.is_dormant(node)) {
        continue;
      }
      if (effect->second.kind == TaskKind::kRegion) {
        visit_region(node);
        continue;
      }
      Places places;
      if (effect->second.kind == TaskKind::kCompute) {
        places = place_operator(node, effect->second);
      } else {
        for (const Operand& operand : effect->second.operands) {
          places.merge(Places(devices_[operand.value()]));
        }
      }
      for (const jit::Value* output : node->outputs()) {
        if (holds_tensors(output->type()) && !method_.effects.host_scalars.contains(output)) {
          devices_[output] = places;
        }
      }
    }
  }

  void visit_region(const jit::Node* node) {
    const std::size_t skipped = node->kind() == prim::Loop ? 1 : 0;  // A loop's counter and condition.
    for (const jit::Block* block : node->blocks()) {
      for (std::size_t i = skipped; i < block->inputs().size(); ++i) {
        devices_[block->inputs()[i]] = Places(devices_[node->input(i + 1)]);
      }
      visit(block);
      for (std::size_t i = 0; i < node->outputs().size(); ++i) {
        Places own = devices_[block->outputs()[i + skipped]];
        devices_[node->output(i)].merge(own);
      }
    }
  }

  Places place_operator(const jit::Node* node, const Effect& effect) {
    const std::string path = module_path(node);
    const auto* const entry = entry_for(map_, path);
    Places places = entry == nullptr ? Places() : Places{computing_device(entry->second)};
    for (const Operand& operand : effect.operands) {
      const auto weight = method_.program.attributes.find(operand.value());
      const bool is_weight = weight != method_.program.attributes.end();
      const Places& own = devices_[operand.value()];
      if (own.empty() || operand.access == Access::kAsItIs || (entry != nullptr && !is_weight)) {
        continue;
      }
      if (places.empty()) {
        places = own;
      } else if (std::ranges::none_of(own, [&](const std::string& each) { return places.contains(each); })) {
        refuse(node, path);
      }
    }
    return places;
  }

  [[noreturn]] static void refuse(const jit::Node* node, const std::string& path) {
    fail(
        "accelerate cannot run this plan: it moves tensors only into modules, and {} has an {} of tensors from two "
        "devices\n  {}",
        path.empty() ? "the model's own code" : path, node->kind().toQualString(),
        path.empty()
            ? "keep_together cannot help there; pin the modules that make them to one device, or run the split itself"
            : fmt::format("plan with keep_together on {} and the blocks like it, or run the split itself", path));
  }

  const MethodAnalysis& method_;
  const std::map<std::string, std::string>& map_;
  std::string main_device_;
  std::unordered_map<const jit::Value*, Places> devices_;
};

}  // namespace

void check_accelerate_can_run(const Analysis& analysis,
                              const std::vector<std::pair<std::string, std::string>>& device_map) {
  const auto first = std::ranges::find_if(device_map, [](const auto& entry) { return entry.second != "cpu"; });
  const std::map by_path(device_map.begin(), device_map.end());
  for (const MethodAnalysis& method : analysis.methods) {
    AccelerateRun(method, by_path, first == device_map.end() ? "cpu" : first->second).check();
  }
}

}  // namespace cleave
