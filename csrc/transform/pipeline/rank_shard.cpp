#include "transform/pipeline/rank_shard.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <torch/csrc/jit/api/function_impl.h>

#include <map>
#include <set>

#include "ir/builder.h"
#include "ir/clone_module.h"
#include "transform/split/relocate.h"

namespace cleave {
namespace {

/// For each storage that some segment is given, the ranks that compute on it.
using Users = std::map<const c10::StorageImpl*, std::set<std::int64_t>>;

void add_users(const ExecutionPlan& execution, Users& users) {
  for (const ExecutionPlan::Segment& segment : execution.segments) {
    for (std::size_t i = 0; i < segment.inputs.size(); ++i) {
      const c10::IValue value = execution.slots[segment.inputs[i]].fixed.value_or(c10::IValue());
      if (value.isModule()) {
        continue;
      }
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        std::set<std::int64_t>& ranks = users[is_plain(tensor) ? tensor.storage().unsafeGetStorageImpl() : nullptr];
        if (!segment.only_looks_at(i)) {
          ranks.insert(segment.rank);
        }
      });
    }
  }
}

void add_guards(jit::Module& split) {
  split.register_attribute(kRankShardAttribute, c10::BoolType::get(), true);
  split.register_attribute(kRankAttribute, c10::IntType::get(), 0);
  for (jit::Function* function : functions_of(split)) {
    jit::Graph& graph = *jit::toGraphFunction(*function).graph();
    const jit::WithInsertPoint top(graph.param_node()->next());
    emit_raise_if(graph.insertGetAttr(graph.inputs()[0], kRankShardAttribute),
                  "this module holds one rank's share of a split; run it with a Pipeline, under torchrun");
  }
}

}  // namespace

std::filesystem::path file_of_rank(const std::filesystem::path& path, std::int64_t rank) {
  return std::filesystem::path(path).replace_extension(fmt::format("rank{}{}", rank, path.extension().string()));
}

void for_each_rank_shard(jit::Module split, const Plan& plan, const std::vector<c10::Device>& devices,
                         const std::function<void(std::int64_t, const jit::Module&)>& take) {
  Users users;
  for (const std::string& method : plan.methods) {
    add_users(make_execution_plan(split, plan, method, /*by_rank=*/true), users);
  }
  add_guards(split);
  for (std::int64_t rank = 0; rank < ranks_of(plan); ++rank) {
    DeepCopy keep_own([&](const at::Tensor& tensor) {
      if (!is_plain(tensor)) {
        return tensor;
      }
      bool is_here = false;
      for (std::size_t i = 0; i < devices.size(); ++i) {
        is_here = is_here || (plan.devices[i].rank == rank && label_of(devices[i]) == tensor.device());
      }
      const auto found = users.find(tensor.storage().unsafeGetStorageImpl());
      const bool is_needed = found == users.end() ? rank == 0 : found->second.contains(rank);
      const at::Tensor content = is_needed ? tensor : at::zeros({}, tensor.dtype()).expand(tensor.sizes());
      return claim_device(content, is_here ? tensor.device() : c10::kCPU).set_requires_grad(tensor.requires_grad());
    });
    jit::Module shard = keep_own(split._ivalue()).toModule();
    shard.setattr(kRankAttribute, rank);
    take(rank, shard);
  }
}

}  // namespace cleave
