#include "ir/cache.h"

#include "support/fail.h"

namespace cleave {

Program with_cache(Program program, const c10::FunctionSchema& schema,
                   const std::map<std::string, std::int64_t>& cache) {
  jit::Graph& graph = *program.graph;
  jit::Value* result = graph.outputs()[0];
  const c10::TupleTypePtr tuple = result->type()->cast<c10::TupleType>();
  for (const auto& [name, field] : cache) {
    const std::optional<int> input = schema.argumentIndexWithName(name);
    if (input && (tuple == nullptr || field < 0 || field >= std::ssize(tuple->elements()))) {
      fail(
          "cache says that {} returns {} at position {}, and it returns {}\n  return a tuple, and give the position in "
          "it "
          "of the new {}",
          program.method, name, field, result->type()->annotation_str(), name);
    }
    if (input) {
      program.cache.push_back({name, static_cast<std::size_t>(*input), static_cast<std::size_t>(field)});
    }
  }
  if (!program.cache.empty() && (result->node()->kind() != prim::TupleConstruct || result->uses().size() > 1)) {
    const jit::WithInsertPoint guard(graph.return_node());
    jit::Node* fields = graph.insertNode(graph.createTupleUnpack(result));
    jit::Node* rebuilt = graph.insertNode(graph.createTuple(fields->outputs(), tuple->name() ? tuple : nullptr));
    graph.return_node()->replaceInput(0, rebuilt->output());
  }
  return program;
}

}  // namespace cleave
