#pragma once

#include <torch/csrc/jit/ir/ir.h>

namespace cleave {

/// Emits a constant that holds a C++ object, which lives as long as any clone of the graph or its compiled code.
/// State has to reach an operator as an input: the interpreter shares one operation among all nodes of a kind.
inline torch::jit::Value* emit_state(torch::jit::Graph& graph, c10::intrusive_ptr<torch::CustomClassHolder> state) {
  // A graph that holds a bare capsule cannot be printed, so it goes inside an object.
  static const auto type = c10::ClassType::create("__torch__.cleave.State", {});
  const auto object = c10::ivalue::Object::create(c10::StrongTypePtr(nullptr, type), 1);
  object->setSlot(0, c10::IValue::make_capsule(std::move(state)));
  return graph.insertNode(graph.create(c10::prim::Constant))->ival_(c10::attr::value, object)->output()->setType(type);
}

template <class State>
c10::intrusive_ptr<State> state_in(const c10::IValue& constant) {
  return c10::static_intrusive_pointer_cast<State>(constant.toObjectRef().getSlot(0).toCapsule());
}

}  // namespace cleave
