#include "cli/reference.h"

#include <torch/csrc/jit/api/function_impl.h>

#include "ir/program.h"

namespace cleave::cli {
namespace {

bool only_asks_about_a_device(const jit::Node* node) {
  const std::string_view name = node->kind().toQualString();
  return name == "aten::eq" || name == "aten::ne" || name == "prim::type" || name == "prim::index";
}

}  // namespace

void keep_on_host(const jit::Module& module) {
  for (jit::Function* function : module._ivalue()->compilation_unit()->get_functions()) {
    jit::Graph& graph = *jit::toGraphFunction(*function).graph();
    for (jit::Node* node : all_nodes(graph)) {
      const bool names_a_device = node->outputs().size() == 1 && node->kind() != prim::device &&
                                  node->output()->type()->kind() == c10::TypeKind::DeviceObjType;
      if (names_a_device) {
        const jit::WithInsertPoint guard(node);
        jit::Value* host = graph.insertConstant(c10::Device(c10::kCPU));
        for (const jit::Use& use : std::vector(node->output()->uses())) {
          if (!only_asks_about_a_device(use.user)) {
            use.user->replaceInput(use.offset, host);
          }
        }
      } else if (node->kind() == c10::Symbol::aten("cuda")) {
        node->output()->replaceAllUsesWith(node->input());
        node->destroy();
      }
    }
  }
}

}  // namespace cleave::cli
