#include "helpers/random_program.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <random>

#include "support/text.h"

namespace cleave::test {
namespace {

/// Fills in templates: $t is any tensor, $l a list, $n a new tensor, $m a new list, and $v a variable to assign.
class Writer {
 public:
  explicit Writer(unsigned seed) : random_(seed), shape_steered_(seed % 2 == 0) {}

  std::string write() {
    text_ =
        "def scaled(self, value: Tensor, scale: Optional[Tensor]) -> Tensor:\n"
        "  is_given = scale is not None\n"
        "  value = torch.tanh(value)\n"
        "  if is_given and scale is not None:\n"
        "    value = value * scale.expand(value.size())\n"
        "  return value\n";
    text_ += "def forward(self, x: Tensor, y: Tensor, out: List[Tensor], flag: bool, steps: int):\n";
    line("$n = torch.sin(x) + self.weight", 1);
    block(1, 4 + below(12));
    line(pick({"return $t", "return $t, $t", "return [$t, $t], $t", "return {'a': $t, 'b': $t}", "return $l, $t",
               "return $t, $t[1:], $t[0]", "return $t.chunk(2), x[1], $t"}),
         1);
    return text_;
  }

 private:
  std::size_t below(std::size_t limit) { return random_() % limit; }
  std::string pick(const std::vector<std::string>& options) { return options[below(options.size())]; }

  void block(int depth, std::size_t length) {
    for (std::size_t i = 0; i < length; ++i) {
      const std::size_t kind = below(100);
      if (kind < 6) {
        rarity(depth);
      } else if (kind < 28) {
        line(pick({"$n = torch.tanh($t)", "$n = $t + $t", "$n = $t * torch.cos($t)",
                   "$n = torch.mm($t, self.weight) / 4", "$n = torch.relu_($t - $t)", "$n = torch.softmax($t, 1)",
                   "$n = $t + torch.eye(4)", "$n = $t / $t.size(0)", "$n = torch.ones(4, 4, device=$t.device) - $t",
                   "$v = torch.sigmoid($t)", "$n = torch.cat([$t, $t])[2:6]", "$n = $t.clone()"}),
             depth);
      } else if (kind < 44) {
        line(pick({"$n = $t.t()", "$n = $t[:]", "$n = $t.reshape(16).view(4, 4)", "$n = $t.contiguous()", "$v = $t",
                   "$n = $t.unsqueeze(0).unbind()[0]", "$n = $t.float()", "$n = $t if flag else $t", "$n = $t.detach()",
                   "$n = $t.chunk(1)[0]"}),
             depth);
      } else if (kind < 60) {
        line(pick({"$t.mul_(0.5)", "$t.add_(torch.tanh($t))", "$t[1].zero_()", "$t[:, :2].sub_(1)", "$n = $t.neg_()",
                   "$t.copy_(torch.cos($t))", "$t[0] = torch.sin($t[2])", "$v += torch.tanh($t)"}),
             depth);
      } else if (kind < 72) {
        line(pick({"$m = [$t, $t]", "$l.append($t)", "$n = $l[-1]", "$n = torch.stack($l).mean(0)", "$l[0] = $t",
                   "$m = $l", "$n = {'a': $t, 'b': $t}['a' if flag else 'b']", "$n = ($t, $t)[1]"}),
             depth);
      } else if (kind < 78) {
        line(pick({"self.last = torch.tanh($t)", "$n = self.last", "self.calls += 1", "$n = $t / (self.calls + 1)",
                   "self.total.add_(torch.tanh($t))", "$n = self.total"}),
             depth);
      } else if (kind < 82) {
        line(pick({"$n = torch.rand_like($t)", "$n = $t + torch.randn(4, 4)", "$t.uniform_()"}), depth);
        line("$t.add_(1)", depth);
        line("out.append(" + tensors_.back() + " + 0)", depth);
      } else if (kind < 84) {
        line("if steps == 3:", depth);
        line(pick({"assert flag, 'stop'", in_loop_ ? "break" : "assert not flag, 'halt'",
                   in_loop_ ? "continue" : "pass"}),
             depth + 1);
      } else if (depth < 4) {
        region(depth, kind < 93);
      } else {
        line("pass", depth);
      }
    }
  }

  /// Each writes to none of its own tensors before it is done with them, as autograd and `expand` demand.
  void rarity(int depth) {
    const std::string own = fmt::format("r{}", ++names_);
    const std::vector<std::vector<std::string>> choices{
        {"@ = $t.clone().requires_grad_(True)", "torch.set_grad_enabled(True)",
         "@_sum = (torch.tanh(torch.mm(@, self.weight)) * torch.cos($t) + @.t().contiguous()).sum()",
         "torch.set_grad_enabled(False)", "@_slope = torch.autograd.grad([@_sum], [@])[0]",
         "$n = @_slope.contiguous().clone() if @_slope is not None else x"},
        {"@ = $t.clone().requires_grad_(True)", "@_plain = torch.sin(@)", "torch.set_grad_enabled(True)",
         "@_sum = (torch.cos(@) * @_plain).sum()", "torch.set_grad_enabled(False)", "@_sum.backward()",
         "$n = @.grad * 1"},
        {"@ = torch.Generator()", "@.manual_seed(7)", "@_noisy = $t + torch.randn([4, 4], generator=@)",
         "$n = torch.bernoulli(torch.sigmoid(@_noisy), generator=@)", "out.append(@_end)"},
        {"$n = self.scaled($t, self.absent)"},
        {"$n = self.scaled($t, self.maybe)", "self.maybe = torch.tanh($t) if flag else None"},
        {"@ = torch.relu($t).view(2, 2, 4).permute(2, 0, 1).unsqueeze(1).expand(-1, 3, -1, -1)",
         "$n = torch.sin(@.view(4, 3, 4)).sum(1)"}};
    for (const std::string& pattern : choices[below(choices.size())]) {
      line(replaced(replaced(pattern, "@_end", tensors_.back() + " + 0"), "@", own), depth);
    }
  }

  void region(int depth, bool branch) {
    const bool was_in_loop = std::exchange(in_loop_, in_loop_ || !branch);
    line(branch ? pick({"if flag:", "if steps > 1:", shape_steered_ ? "if not flag:" : "if bool($t.sum() > 0.1234):"})
                : pick({"for _ in range(steps):", "for _ in range(2):"}),
         depth);
    nested(depth + 1);
    if (branch && below(2) == 0) {
      line("else:", depth);
      nested(depth + 1);
    }
    in_loop_ = was_in_loop;
  }

  void nested(int depth) {
    const std::size_t tensors = tensors_.size();
    const std::size_t lists = lists_.size();
    block(depth, 1 + below(4));
    tensors_.resize(tensors);
    lists_.resize(lists);
  }

  void line(const std::string& pattern, int depth) {
    std::string code;
    std::vector<std::pair<std::vector<std::string>*, std::string>> defined;
    for (std::size_t i = 0; i < pattern.size(); ++i) {
      const char slot = pattern[i] == '$' ? pattern[++i] : '\0';
      if (slot == 'n' || slot == 'm') {
        code += defined.emplace_back(slot == 'n' ? &tensors_ : &lists_, fmt::format("v{}", ++names_)).second;
      } else if (slot == 'l') {
        code += lists_[below(lists_.size())];
      } else if (slot == 't' && below(8) == 0) {
        code += tensors_[below(tensors_.size())];
      } else if (slot != '\0') {  // Mostly recent locals: a write to an argument pins much to the host.
        code += tensors_.size() == 2
                    ? "x"
                    : tensors_[tensors_.size() - 1 - below(std::min<std::size_t>(tensors_.size() - 2, 5))];
      } else {
        code += pattern[i];
      }
    }
    for (const auto& [scope, name] : defined) {
      scope->push_back(name);
    }
    text_ += std::string(2 * static_cast<std::size_t>(depth), ' ') + code + "\n";
  }

  std::mt19937 random_;
  bool shape_steered_;
  bool in_loop_ = false;
  int names_ = 0;
  std::vector<std::string> tensors_{"x", "y"};
  std::vector<std::string> lists_{"out"};
  std::string text_;
};

unsigned from_environment(const char* name, unsigned otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoul(text);
}

}  // namespace

Module RandomProgram::module(std::vector<std::pair<std::string, c10::IValue>> more_attributes) const {
  more_attributes.insert(more_attributes.begin(), {{"weight", normal({4, 4}, 1)},
                                                   {"total", normal({4, 4}, 2)},
                                                   {"last", normal({4, 4}, 3)},
                                                   {"calls", 0},
                                                   {"absent", c10::IValue()},
                                                   {"maybe", normal({4, 4}, 7)}});
  return script(source, more_attributes);
}

bool RandomProgram::runs() const {
  const at::NoGradGuard no_grad;
  Module unsplit = module();
  return std::ranges::all_of(calls, [&](const Inputs& call) {
    try {
      unsplit.forward(deep_copy(c10::ivalue::Tuple::create(call)).toTupleRef().elements().vec());
    } catch (const std::exception& error) {
      return std::string_view(error.what()).find("Expected Tensor but got None") == std::string_view::npos;
    }
    return true;
  });
}

RandomProgram random_program(unsigned seed) {
  const at::Tensor x = normal({4, 4}, 4);
  const at::Tensor y = normal({4, 4}, 5);
  const c10::List<at::Tensor> out({normal({4, 4}, 6)});
  return {Writer(seed).write(), {{x, y, out, true, 2}, {y, y.t(), out, false, 0}, {y, x, out, seed % 4 < 2, 3}}};
}

std::vector<unsigned> seeds(unsigned quick) {
  std::vector<unsigned> all(from_environment("CLEAVE_TEST_SEEDS", quick));
  std::iota(all.begin(), all.end(), from_environment("CLEAVE_TEST_FIRST_SEED", 0));
  return all;
}

}  // namespace cleave::test
