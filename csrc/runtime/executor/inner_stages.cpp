#include "runtime/executor/inner_stages.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/core/builtin_function.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "ir/program.h"
#include "ir/values.h"
#include "runtime/executor/scheduler.h"
#include "transform/split/executor.h"
#include "transform/stream/fetches.h"

namespace cleave {
namespace {

/// Replaces `stack`, the stage's arguments, with its result. The work is ordered within the calling thread's streams.
void run_inner_stage(jit::GraphExecutor& stage, std::size_t worker, const Streams& streams, jit::Stack& stack) {
  const Streams own = Streams::current(c10::fmap(streams.all(), [](c10::Stream stream) { return stream.device(); }));
  const at::ThreadLocalState settings;
  const Events ready = own.record();
  Events done;
  std::exception_ptr error;
  Scheduler::run_on(worker, [&] {
    const at::ThreadLocalStateGuard settings_guard(settings);
    const c10::MultiStreamGuard stream_guard(streams.all());
    streams.wait_for(ready);
    for (const c10::IValue& argument : stack) {
      streams.hold(argument);
    }
    try {
      stage.run(stack);
    } catch (...) {  // The kernels that it has queued must still be waited for.
      error = std::current_exception();
    }
    done = streams.record();
  });
  own.wait_for(done);
  if (error) {
    std::rethrow_exception(error);
  }
  own.hold(stack.back());
}

}  // namespace

std::unique_ptr<jit::Function> handed_to_worker(jit::Function& stage, std::size_t worker, Streams streams) {
  const std::shared_ptr<jit::Graph> code = inline_stages(*jit::toGraphFunction(stage).graph());
  overlap_fetches(*code);
  const auto executor = executor_for_piece(code, stage.name());
  return std::make_unique<jit::BuiltinOpFunction>(
      stage.qualname(), stage.getSchema(), [&stage, executor, worker, streams = std::move(streams)](jit::Stack& stack) {
        const auto first = stack.end() - static_cast<std::ptrdiff_t>(stage.num_inputs());
        jit::Stack own(std::make_move_iterator(first), std::make_move_iterator(stack.end()));
        stack.erase(first, stack.end());
        run_inner_stage(*executor, worker, streams, own);
        stack.push_back(std::move(own.back()));
      });
}

std::shared_ptr<jit::Graph> with_stand_ins(jit::Graph& graph,
                                           const std::map<jit::Function*, std::unique_ptr<jit::Function>>& stand_ins) {
  std::shared_ptr<jit::Graph> copy = graph.copy();
  for (jit::Node* node : all_nodes(*copy)) {
    const auto type = node->kind() == prim::Constant ? node->output()->type()->cast<c10::FunctionType>() : nullptr;
    if (type && stand_ins.contains(type->function())) {
      node->output()->setType(c10::FunctionType::create(stand_ins.at(type->function()).get()));
    }
  }
  return copy;
}

}  // namespace cleave
