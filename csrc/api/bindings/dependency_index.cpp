// torch.classes.cleave._DependencyIndex, which serves torch_cleave alone. Nodes and values cross by name.

#include <cleave/dependency_index.h>
#include <torch/custom_class.h>
#include <torch/library.h>

namespace cleave {
namespace {

using Names = std::vector<std::string>;

struct Index : torch::CustomClassHolder {
  explicit Index(DependencyIndex held) : index(std::move(held)) {}
  Index(const c10::IValue& module, const std::string& method) : index(module.toModule(), method) {}

  [[nodiscard]] std::vector<DependencyIndex::Value*> values(const Names& names) const {
    return c10::fmap(names, [&](const std::string& name) { return index.value(name); });
  }

  template <class T>
  [[nodiscard]] Names names(const std::vector<T*>& items) const {
    return c10::fmap(items, [&](const T* item) { return index.name(item); });
  }

  DependencyIndex index;
};

using Self = c10::intrusive_ptr<Index>;
using Name = const std::string&;

Self share(const DependencyIndex& index) {
  return c10::make_intrusive<Index>(index);
}

void define_queries(torch::class_<Index>& type) {
  type.def("nodes", [](const Self& self) { return self->names(self->index.nodes()); });
  type.def("reads", [](const Self& self, Name node) { return self->names(self->index.reads(self->index.node(node))); });
  type.def("writes",
           [](const Self& self, Name node) { return self->names(self->index.writes(self->index.node(node))); });
  type.def("readers",
           [](const Self& self, Name value) { return self->names(self->index.readers(self->index.value(value))); });
  type.def("writers",
           [](const Self& self, Name value) { return self->names(self->index.writers(self->index.value(value))); });
  type.def("between", [](const Self& self, const Names& start, const Names& end) {
    const DependencyIndex::Span span = self->index.between(self->values(start), self->values(end));
    return std::vector{self->names(span.nodes), self->names(span.inputs), self->names(span.outputs)};
  });
  type.def("blocks",
           [](const Self& self, Name node) { return c10::fmap(self->index.blocks(self->index.node(node)), share); });
  type.def("owner", [](const Self& self) {
    return self->index.owner() == nullptr ? std::nullopt : std::optional(self->index.name(self->index.owner()));
  });
  type.def("should_remove",
           [](const Self& self, Name node) { return self->index.should_remove(self->index.node(node)); });
  type.def("graph", [](const Self& self) { return self->index.graph()->toString(/*print_source_locations=*/false); });
}

void define_edits(torch::class_<Index>& type) {
  type.def("want", [](const Self& self, const Names& values) { self->index.want(self->values(values)); });
  type.def("crop_input", [](const Self& self, Name node, Name value) {
    self->index.crop_input(self->index.node(node), self->index.value(value));
  });
  type.def("crop_output", [](const Self& self, Name node, Name value) {
    self->index.crop_output(self->index.node(node), self->index.value(value));
  });
  type.def("remove", [](const Self& self, Name node, const Names& reserved) {
    self->index.remove(self->index.node(node), self->values(reserved));
  });
  type.def("module", [](const Self& self) { return c10::IValue(self->index.module()._ivalue()); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(cleave, library) {
  torch::class_<Index> type = library.class_<Index>("_DependencyIndex");
  type.def(torch::init<c10::IValue, std::string>());
  define_queries(type);
  define_edits(type);
}

}  // namespace cleave
