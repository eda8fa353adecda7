#include "shard/shards.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "graph/placement.h"
#include "ir/builder.h"
#include "ir/node_kinds.h"
#include "ir/values.h"
#include "shard/host_code.h"
#include "shard/trips.h"
#include "shard/weight_uses.h"
#include "support/fail.h"

namespace cleave::shard {
namespace {

constexpr std::int64_t kMostShards = 4096;

using Shard = ShardedWeight::Shard;

void release_storage(void* storage) {
  delete static_cast<c10::Storage*>(storage);
}

/// The same elements as a dense tensor on the host, on a storage that is only they.
at::Tensor on_own_storage(const at::Tensor& part) {
  void* const start = const_cast<void*>(part.const_data_ptr());  // NOLINT(cppcoreguidelines-pro-type-const-cast)
  const c10::Storage storage(c10::Storage::use_byte_size_t(), part.nbytes(),
                             c10::DataPtr(start, new c10::Storage(part.storage()), release_storage, c10::kCPU));
  return at::empty({0}, part.options()).set_(storage, 0, part.sizes(), part.strides());
}

at::Tensor cut_part(const ShardedWeight& weight, const Shard& shard, bool with_data) {
  const at::Tensor part = weight.whole.detach().narrow(weight.dim, shard.first, shard.end - shard.first);
  at::Tensor own;
  if (part.is_cpu() && part.is_non_overlapping_and_dense()) {
    own = on_own_storage(part);
  } else {
    own = at::empty_like(part, part.options().device(with_data && !part.is_meta() ? at::kCPU : at::kMeta));
    if (!own.is_meta()) {
      own.copy_(part);
    }
  }
  return own.set_requires_grad(weight.whole.requires_grad());
}

std::int64_t from_the_end(const std::vector<int>& factors, int factor) {
  return std::ranges::find(factors, factor) - factors.end();
}

class ShardEmitter {
 public:
  ShardEmitter(Editor& editor, const ShardedWeight& weight, Program& program)
      : editor_(editor), weight_(weight), graph_(*program.graph) {
    for (const Shard& shard : weight.shards) {
      jit::Node* const read = graph_.create(prim::GetAttr, {graph_.inputs()[0]})->s_(c10::attr::name, shard.attribute);
      reads_.push_back(read->insertAfter(graph_.param_node())->output()->setType(c10::TensorType::get()));
      program.attributes[reads_.back()] = {shard.name, shard.tensor};
    }
    program.may_have_other_strides = true;
  }

  void run(const WeightUses& uses) && {
    for (jit::Node* query : uses.queries) {
      const jit::WithInsertPoint point(query);
      if (asks_for_shape(query)) {
        query->output()->replaceAllUsesWith(emit_answer(query, shape_of(weight_.whole.sizes())));
        editor_.destroy(query);
      } else {
        query->replaceInput(0, reads_.front());
      }
    }
    for (const jit::Use& use : uses.passed_on) {
      const jit::WithInsertPoint point(use.user);
      use.user->replaceInput(use.offset, emit_unset(graph_, c10::TensorType::get()));
    }
    for (const std::vector<WeightLink>& path : uses.readers) {
      jit::Node* const reader = path.back().node;
      const jit::WithInsertPoint point(reader);
      const jit::WithCurrentScope scope = editor_.emit_for(reader);
      reader->output(0)->replaceAllUsesWith(emit_reader(path));
    }
    for (const std::vector<WeightLink>& path : uses.readers) {
      for (const WeightLink& link : std::views::reverse(path)) {
        if (link.node->hasUses()) {  // It leads to a later reader too.
          break;
        }
        editor_.destroy(link.node);
      }
    }
  }

 private:
  [[nodiscard]] bool is_last(std::size_t shard) const { return shard + 1 == reads_.size(); }

  /// The link's call for one shard, of which `piece` is made.
  PieceCall call_for(const WeightLink& link, jit::Value* piece, std::size_t shard) {
    PieceCall call{link.node, link.node->kind(), link.node->inputs().vec()};
    // The last piece takes the rest, so that a tensor that is too long still raises.
    const auto slice = [&](jit::Value* tensor, std::int64_t dim) {
      return emit_slice(tensor, dim, weight_.shards[shard].first,
                        is_last(shard) ? INT64_MAX : weight_.shards[shard].end);
    };
    for (std::size_t at = 0; at < link.rule.operands.size(); ++at) {
      const Rule::Operand& operand = link.rule.operands[at];
      jit::Value*& input = call.inputs[operand.slot.input];
      const std::int64_t dim = from_the_end(operand.factors, link.factor);
      if (at == link.operand) {
        input = piece;
      } else if (dim < 0 && !(link.cut().broadcasts && operand.shape.end()[dim].is(1))) {
        input = slice(input, dim);
      }
    }
    for (const auto& [input, factors] : link.rule.optionals) {
      if (const std::int64_t dim = from_the_end(factors, link.factor); dim < 0) {
        call.inputs[input] = emit_map(call.inputs[input], [&](jit::Value* tensor) { return slice(tensor, dim); });
      }
    }
    return call;
  }

  jit::Value* emit_piece(const PieceCall& call) {
    jit::Node* const piece = call.emit();
    editor_.name_piece(piece, call.original);
    return piece->output(0);
  }

  /// A shard as the reader takes it.
  jit::Value* emit_shard(const std::vector<WeightLink>& path, std::size_t shard) {
    jit::Value* piece = reads_[shard];
    for (const WeightLink& link : std::span(path).first(path.size() - 1)) {
      piece = emit_piece(call_for(link, piece, shard));
    }
    return piece;
  }

  jit::Value* emit_reader(const std::vector<WeightLink>& path) {
    const WeightLink& reader = path.back();
    if (reader.cut().kind == Factor::Kind::kLookup) {
      return reader.node->kind() == aten::embedding ? emit_lookup(path, reader.node->input(1)) : emit_bags(path);
    }
    const bool is_summed = reader.cut().kind == Factor::Kind::kSummed;
    std::vector<jit::Value*> pieces;
    for (std::size_t shard = 0; shard < reads_.size(); ++shard) {
      PieceCall call = call_for(reader, emit_shard(path, shard), shard);
      const c10::FunctionSchema& schema = reader.node->schema();
      if (is_summed && shard > 0 && schema.argumentIndexWithName("bias")) {
        call.argument("bias") = graph_.insertConstant({});
      } else if (is_summed && shard > 0 && schema.argumentIndexWithName("beta")) {
        call.argument("beta") = graph_.insertConstant(0);
      }
      pieces.push_back(emit_piece(call));
      if (is_summed && shard > 0) {
        pieces = {graph_.insert(aten::add, {pieces.front(), pieces.back()})};
      }
    }
    if (is_summed) {
      return pieces.front();
    }
    jit::Value* const list = graph_.insertNode(graph_.createList(c10::TensorType::get(), pieces))->output();
    return graph_.insert(aten::cat, {list, from_the_end(reader.rule.results.front().factors, reader.factor)});
  }

  /// Each shard looks up all indices, clamped to its own rows, and replaces the rows so far where the index reaches it.
  /// The first shard has no lower limit and the last no upper, so an index out of range raises there.
  jit::Value* emit_lookup(const std::vector<WeightLink>& path, jit::Value* indices) {
    jit::Node* const reader = path.back().node;
    const bool is_bag = reader->kind() != aten::embedding;
    const Size padding = is_bag ? -1 : Size::of(reader->namedInput("padding_idx"));
    jit::Value* rows = nullptr;
    for (std::size_t at = 0; at < reads_.size(); ++at) {
      const Shard& shard = weight_.shards[at];
      const c10::IValue low = at == 0 ? c10::IValue() : c10::IValue(0);
      const c10::IValue high = is_last(at) ? c10::IValue() : c10::IValue(shard.end - shard.first - 1);
      jit::Value* const shifted = at == 0 ? indices : graph_.insert(aten::sub, {indices, shard.first});
      jit::Value* const own = graph_.insert(aten::clamp, {shifted, low, high});
      const Size has_padding = at_least(padding, shard.first) * at_least(shard.end - 1, padding);
      jit::Value* const own_padding = choose(has_padding, padding - shard.first, -1).emit(graph_);
      jit::Value* const found =
          graph_.insert(aten::embedding, {emit_shard(path, at), own, own_padding, false, reader->namedInput("sparse")});
      if (!is_bag) {
        editor_.name_piece(found->node(), reader);
      }
      if (at == 0) {
        rows = found;
        continue;
      }
      jit::Value* const reaches = graph_.insert(aten::unsqueeze, {graph_.insert(aten::ge, {indices, shard.first}), -1});
      rows = graph_.insert(aten::where, {reaches, found, rows});
    }
    return rows;
  }

  /// The bags are summed from the rows that were looked up, in their old order.
  jit::Value* emit_bags(const std::vector<WeightLink>& path) {
    jit::Node* const reader = path.back().node;
    jit::Value* const indices = reader->input(1);
    PieceCall call{reader, reader->kind(), reader->inputs().vec()};
    call.inputs[0] = emit_lookup(path, graph_.insert(aten::flatten, {indices}));
    jit::Value* const places = graph_.insert(aten::arange, {graph_.insert(c10::Symbol::aten("numel"), {indices})},
                                             {{"dtype", graph_.insert(prim::dtype, {indices})}});
    call.inputs[1] = graph_.insert(aten::reshape_as, {places, indices});
    call.argument("sparse") = graph_.insertConstant(false);
    return emit_piece(call);
  }

  Editor& editor_;
  const ShardedWeight& weight_;
  jit::Graph& graph_;
  std::vector<jit::Value*> reads_;
};

}  // namespace

IdVector<WeightId, at::Tensor> weight_tensors(const Analysis& analysis) {
  IdVector<WeightId, at::Tensor> tensors(analysis.graph.weights.size());
  for (const MethodAnalysis& method : analysis.methods) {
    for (const CopyRules::Source& source : method.copies.sources) {
      if (source.value.isTensor() && is_plain(source.value.toTensor())) {
        tensors[analysis.weight_of.at(source.value.toTensor().storage().unsafeGetStorageImpl())] =
            source.value.toTensor();
      }
    }
  }
  return tensors;
}

bool has_dense_shards(const at::Tensor& weight, std::int64_t dim) {
  return weight.is_non_overlapping_and_dense() && weight.stride(dim) * weight.size(dim) == weight.numel();
}

ShardedWeight outline_shards(const at::Tensor& whole, const std::string& name, std::int64_t dim, std::int64_t pieces,
                             std::size_t number) {
  std::string skipped;
  for (std::int64_t earlier = 0; earlier < dim; ++earlier) {
    skipped += ":,";
  }
  ShardedWeight weight{whole, dim, {}};
  for (std::int64_t at = 0; at < pieces; ++at) {
    const std::int64_t first = whole.size(dim) * at / pieces;
    const std::int64_t end = whole.size(dim) * (at + 1) / pieces;
    weight.shards.push_back({fmt::format("_cleave_shard_{}_{}", number, at),
                             fmt::format("{}[{}{}:{}]", name, skipped, first, end),
                             first,
                             end,
                             {}});
  }
  return weight;
}

std::vector<ShardedWeight> cut_weights(const Analysis& analysis, const std::vector<Plan::Sharding>& shards,
                                       bool with_data) {
  const IdVector<WeightId, at::Tensor> tensors = weight_tensors(analysis);
  const IdVector<WeightId, std::string> names = weight_names(analysis.graph);
  std::vector<ShardedWeight> weights;
  for (const Plan::Sharding& each : shards) {
    const auto name = std::ranges::find(names, each.weight);
    const at::Tensor whole = name == names.end() ? at::Tensor() : tensors[static_cast<WeightId>(name - names.begin())];
    if (!whole.defined() || each.dim >= whole.dim() || each.pieces < 2 ||
        each.pieces > std::min(whole.size(each.dim), kMostShards)) {
      fail(
          "the plan cuts '{}' into {} shards along dimension {}, and the model has no such weight\n  plan again, and "
          "leave the cuts as they are",
          each.weight, each.pieces, each.dim);
    }
    ShardedWeight weight = outline_shards(whole, each.weight, each.dim, each.pieces, weights.size());
    for (Shard& shard : weight.shards) {
      shard.tensor = cut_part(weight, shard, with_data);
    }
    weights.push_back(std::move(weight));
  }
  return weights;
}

at::Tensor contents_of(const ShardedWeight& weight, const ShardedWeight::Shard& shard) {
  return shard.tensor.is_meta() ? cut_part(weight, shard, /*with_data=*/true) : shard.tensor;
}

void apply_shards(Editor& editor, const std::vector<ShardedWeight>& weights) {
  for (MethodAnalysis& method : editor.analysis.methods) {
    std::vector<WeightUses> uses;  // All are found first, as the analysis then goes out of date.
    std::set<const jit::Node*> claimed;
    for (const ShardedWeight& weight : weights) {
      const jit::Node* obstacle = uses.emplace_back(find_uses(method, weight.whole, weight.dim)).obstacle;
      std::set<const jit::Node*> own;
      for (const WeightLink& link : std::views::join(uses.back().readers)) {
        own.insert(link.node);
        obstacle = claimed.contains(link.node) ? link.node : obstacle;
      }
      claimed.merge(own);
      if (obstacle != nullptr) {
        fail("{} cannot work on the shard {}: no rule cuts {} that way\n  plan again, and leave the cuts as they are",
             method.program.method, weight.shards.front().name, obstacle->kind().toQualString());
      }
    }
    for (std::size_t at = 0; at < weights.size(); ++at) {
      ShardEmitter(editor, weights[at], method.program).run(uses[at]);
    }
  }
  editor.analysis.sharded = weights;
}

}  // namespace cleave::shard
