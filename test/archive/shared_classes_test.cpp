#include "archive/module_writer.h"
#include "helpers/modules.h"

namespace cleave::test {
namespace {

/// Each call makes a class of its own, all with one name.
Module counter(const std::string& step, int seed) {
  return script("def forward(self, x: Tensor):\n  self.total = self.total + " + step + "\n  return x * self.total",
                {{"total", normal({4}, seed)}});
}

Module parent(const std::vector<Module>& children, const std::string& body) {
  Module module("Parent");
  for (std::size_t i = 0; i < children.size(); ++i) {
    module.register_module("m" + std::to_string(i), children[i]);
  }
  module.define("def forward(self, x: Tensor):\n  " + body + "\n");
  return module;
}

c10::ClassTypePtr class_of(const Module& module, const std::string& child) {
  return module.attr(child).toModule().type();
}

TEST(SharedClasses, MergeOnlyEqualCodeAndKeepEachModulesState) {
  const auto make = [] {
    const auto pair = [](const Module& a, const Module& b) {
      return parent({a, b}, "return self.m1.forward(self.m0.forward(x))");
    };
    const Module tied = counter("0.5", 0);
    return parent({pair(tied, counter("0.5", 1)), pair(counter("0.5", 2), tied),
                   pair(counter("0.5", 3), counter("0.50000000001", 4))},
                  "return self.m2.forward(self.m1.forward(self.m0.forward(x)))");
  };
  const Module shared = share_classes(make());
  EXPECT_EQ(class_of(shared, "m0"), class_of(shared, "m1"));
  EXPECT_NE(class_of(shared, "m0"), class_of(shared, "m2"));
  const std::vector<Inputs> calls(3, {normal({4})});
  EXPECT_TRUE(behaves_alike(reloaded(make()), reloaded(shared), calls));
  EXPECT_TRUE(behaves_alike(make(), shared, calls));
}

TEST(SharedClasses, LeaveAModuleThatIsUsedAsAValue) {
  const auto is_left = [](const Module& module) { return share_classes(module)._ivalue() == module._ivalue(); };
  const std::vector children{counter("1", 0), counter("1", 1)};
  EXPECT_FALSE(is_left(parent(children, "return self.m0.forward(x)")));
  EXPECT_TRUE(is_left(parent(children, "return self.m0, x")));
  EXPECT_TRUE(is_left(parent(children, "return [self.m0][x.dim()].forward(x)")));

  Module holder = parent(children, "return x");
  holder.register_attribute("maybe", c10::OptionalType::create(children[0].type()), children[0]._ivalue());
  EXPECT_TRUE(is_left(parent({holder}, "return x")));
}

}  // namespace
}  // namespace cleave::test
