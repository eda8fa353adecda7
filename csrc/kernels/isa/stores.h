#pragma once

#include "kernels/isa/functions.h"
#include "kernels/layers/routines.h"

namespace cleave::CPU_CAPABILITY {

using namespace layers;

inline constexpr int kLanes = Floats::size();

/// Calls `work` with each number below kCount as a constant, so that arrays which it indexes stay in registers.
template <int kCount, class Work>
C10_ALWAYS_INLINE void unrolled(const Work& work) {
  [&]<int... kEach>(std::integer_sequence<int, kEach...>) C10_ALWAYS_INLINE_ATTRIBUTE {
    (work(std::integral_constant<int, kEach>()), ...);
  }(std::make_integer_sequence<int, kCount>());
}

#ifdef __AVX512F__
using Register = __m512;
#else
using Register = __m256;
#endif

/// sum += a * b, in the register that `sum` is in. Given the choice, GCC moves sums about until it runs out of
/// registers.
C10_ALWAYS_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  Register raw = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(raw) : "v"(static_cast<Register>(a)), "v"(static_cast<Register>(b)));
  sum = raw;
}

/// Keeps GCC from working out all the addresses of an unrolled loop ahead, on the stack.
template <class Float>
C10_ALWAYS_INLINE void keep_in_register(Float*& place) {
  asm volatile("" : "+r"(place));
}

/// Loads and stores of all a vector's lanes.
struct AllLanes {
  static C10_ALWAYS_INLINE Floats load(const float* from) { return Floats::loadu(from); }
  static C10_ALWAYS_INLINE Floats load(const float* from, Floats /*others*/) { return Floats::loadu(from); }
  static C10_ALWAYS_INLINE void store(Floats x, float* to) { x.store(to); }
};

/// The same for the first lanes only, at the end of a row. The other lanes are loaded as zeros, or from `others`.
class FirstLanes {
 public:
#ifdef __AVX512F__
  explicit FirstLanes(std::int64_t count) : mask_(static_cast<__mmask16>((1U << count) - 1)) {}
  C10_ALWAYS_INLINE Floats load(const float* from) const { return _mm512_maskz_loadu_ps(mask_, from); }
  C10_ALWAYS_INLINE Floats load(const float* from, Floats others) const {
    return _mm512_mask_loadu_ps(others, mask_, from);
  }
  C10_ALWAYS_INLINE void store(Floats x, float* to) const { _mm512_mask_storeu_ps(to, mask_, x); }

 private:
  __mmask16 mask_;
#else
  explicit FirstLanes(std::int64_t count)
      : mask_(_mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                                 _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))) {}
  C10_ALWAYS_INLINE Floats load(const float* from) const { return _mm256_maskload_ps(from, mask_); }
  C10_ALWAYS_INLINE Floats load(const float* from, Floats others) const {
    return _mm256_blendv_ps(others, load(from), _mm256_castsi256_ps(mask_));
  }
  C10_ALWAYS_INLINE void store(Floats x, float* to) const { _mm256_maskstore_ps(to, mask_, x); }

 private:
  __m256i mask_;
#endif
};

/// Calls `work(start, lanes)` for each vector of a row.
template <class Work>
C10_ALWAYS_INLINE void by_vectors(std::int64_t count, const Work& work) {
  std::int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    work(at, AllLanes());
  }
  if (at < count) {
    work(at, FirstLanes(count - at));
  }
}

template <class Stored>
C10_ALWAYS_INLINE Floats load_as_floats(const Stored* from) {
  if constexpr (std::is_same_v<Stored, float>) {
    return Floats::loadu(from);
  } else {
    Floats x;
    at::vec::load_to_float(from, x);
    return x;
  }
}

C10_ALWAYS_INLINE float sum_of_lanes(Floats x) {
  return at::vec::vec_reduce_all<float>([](Floats a, Floats b) { return a + b; }, x);
}

/// Does what a `Store` says to one vector of columns, for any number of rows.
template <class Lanes>
class ColumnStore {
 public:
  C10_ALWAYS_INLINE ColumnStore(const Store& store, std::int64_t column, Lanes lanes)
      : scale_(store.scale == nullptr ? Floats(1) : lanes.load(store.scale + column)),
        shift_(store.shift == nullptr ? Floats(0) : lanes.load(store.shift + column)),
        low_(store.low),
        high_(store.high),
        lanes_(lanes),
        data_(store.data + column),
        stride_(store.stride),
        residual_(store.residual == nullptr ? nullptr : store.residual + column),
        residual_stride_(store.residual_stride) {}

  C10_ALWAYS_INLINE void operator()(std::int64_t row, Floats sum) const {
    Floats x = at::vec::fmadd(sum, scale_, shift_);
    if (residual_ != nullptr) {
      x = x + lanes_.load(residual_ + (row * residual_stride_));
    }
    lanes_.store(at::vec::clamp(x, low_, high_), data_ + (row * stride_));
  }

 private:
  Floats scale_;
  Floats shift_;
  Floats low_;
  Floats high_;
  Lanes lanes_;
  float* data_;
  std::int64_t stride_;
  const float* residual_;
  std::int64_t residual_stride_;
};

}  // namespace cleave::CPU_CAPABILITY
