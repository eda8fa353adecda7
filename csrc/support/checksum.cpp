#include "support/checksum.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <random>

namespace cleave {
namespace {

using Word = std::uint64_t;
using DoubleWord = __uint128_t;
using Key = std::array<Word, kChecksumBlock / sizeof(Word)>;

constexpr std::size_t kLine = 64;

Key random_key() {
  std::mt19937_64 random(std::random_device{}());
  Key key;
  std::ranges::generate(key, std::ref(random));
  return key;
}

[[gnu::always_inline]] inline Word folded_product(const char* bytes, const Word* key) {
  std::array<Word, 2> pair;
  std::memcpy(pair.data(), bytes, sizeof(pair));
  const DoubleWord product = DoubleWord{pair[0] + key[0]} * (pair[1] + key[1]);
  return static_cast<Word>(product) ^ static_cast<Word>(product >> 64U);
}

[[gnu::always_inline]] inline Word sum_of_line(const char* line, const Word* key) {
  return folded_product(line, key) + folded_product(line + 16, key + 2) + folded_product(line + 32, key + 4) +
         folded_product(line + 48, key + 6);
}

}  // namespace

std::uint64_t checksum_of(std::span<const char> block) {
  static const Key key = random_key();
  Word sum = 0;
  std::size_t at = 0;
  for (; at + kLine <= block.size(); at += kLine) {
    __builtin_prefetch(block.data() + at + kChecksumBlock, 0, 2);  // The processor's own stops at each page's end.
    sum += sum_of_line(&block[at], &key[at / sizeof(Word)]);
  }
  if (at < block.size()) {
    std::array<char, kLine> padded{};
    std::ranges::copy(block.subspan(at), padded.begin());
    sum += sum_of_line(padded.data(), &key[at / sizeof(Word)]);
  }
  return sum;
}

}  // namespace cleave
