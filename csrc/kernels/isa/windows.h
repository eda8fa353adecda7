#pragma once

#include "kernels/isa/stores.h"

namespace cleave::CPU_CAPABILITY {

/// The steps of a window along one axis that fall inside the image, for a window that starts at `start`.
struct Steps {
  std::int64_t first;
  std::int64_t end;
};

inline Steps steps_inside(std::int64_t start, std::int64_t size, std::int64_t dilation, std::int64_t extent) {
  Steps steps{0, size};
  while (steps.first < size && start + (steps.first * dilation) < 0) {
    ++steps.first;
  }
  while (steps.end > steps.first && start + ((steps.end - 1) * dilation) >= extent) {
    --steps.end;
  }
  return steps;
}

/// One line of a result: the offset of its windows' top line in the input, and the window's lines that exist there.
struct WindowLine {
  std::int64_t top;
  std::int64_t offset;
  Steps steps;
};

inline WindowLine window_line(const Pixels& input, const Window& window, std::int64_t line) {
  const std::int64_t top = (line % window.result[0] * window.stride[0]) - window.padding[0];
  return {top, (line / window.result[0] * input.image_stride) + (top * input.line_stride),
          steps_inside(top, window.size[0], window.dilation[0], input.height)};
}

inline constexpr int kNeighbours = 7;

/// kNeighbours adjacent pixels of a depthwise convolution's result, or fewer at the end of a line. Their windows cover
/// a span of pixels in each of `lines` lines. The steps count floats.
struct Neighbours {
  const float* input;  ///< The first span's first pixel, which may be outside the image.
  const float* weights;
  std::int64_t channels;
  std::int64_t lines;
  std::int64_t line_step;
  std::int64_t pixel_step;
  std::int64_t weight_step;  ///< From line to line.
  std::int64_t count;
  /// A window that goes column by column has a part for each, with a span of its own. Any other has one part.
  std::int64_t parts;
  std::int64_t part_step;
  const unsigned* inside;  ///< For each part, a bit for each pixel of its span that is in the image.
  const float* upcoming_input = nullptr;
  const float* upcoming_result = nullptr;
};

/// A pixel that is loaded serves up to kTaps of the neighbours. With kIsWhole, there are kNeighbours, and only the
/// pixels within half a window of the span's ends can be outside the image.
template <int kTaps, int kStride, bool kIsWhole>
[[gnu::flatten]] C10_NOINLINE void convolve_neighbours(const Neighbours own, const Store store) {
  constexpr int kSpan = ((kNeighbours - 1) * kStride) + kTaps;
  const unsigned first_mask = own.inside[0];
  const bool has_limits = store.low != Store().low || store.high != Store().high;
  by_vectors(own.channels, [&](std::int64_t channel, auto lanes) {
    std::array<Floats, kNeighbours> sums;
    unrolled<kNeighbours>([&](auto p) { sums[p] = Floats(0); });
    // The processor does not foresee this order of reads and writes. So the next line's are prefetched, in its own.
    unrolled<(kNeighbours * kLanes + 15) / 16>([&](auto line) {
      const std::int64_t at = (channel * kNeighbours) + (line * 16);
      __builtin_prefetch(own.upcoming_result + at, 0, 2);
      unrolled<kStride * kStride>([&](auto i) {
        __builtin_prefetch(own.upcoming_input + (i / kStride * own.line_step) + (at * kStride) + (i % kStride * 16), 0,
                           2);
      });
    });
    const auto add_span = [&](const float* pixels, const float* weights, unsigned mask) {
      std::array<Floats, kTaps> taps;
      unrolled<kTaps>([&](auto t) { taps[t] = lanes.load(weights + (t * own.channels)); });
      unrolled<kSpan>([&](auto j) {
        if ((kIsWhole && j >= kTaps / 2 && j < kSpan - (kTaps / 2)) || (mask & (1U << j)) != 0) [[likely]] {
          const Floats pixel = lanes.load(pixels);
          unrolled<kNeighbours>([&](auto p) {
            constexpr int kTap = decltype(j)::value - (p * kStride);
            if constexpr (kTap >= 0 && kTap < kTaps) {
              accumulate(sums[p], pixel, taps[kTap]);
            }
          });
        }
        pixels += own.pixel_step;
        keep_in_register(pixels);
      });
    };
    const float* pixels = own.input + channel;
    const float* weights = own.weights + channel;
    for (std::int64_t y = 0; y < own.lines; ++y, pixels += own.line_step, weights += own.weight_step) {
      add_span(pixels, weights, first_mask);
      for (std::int64_t part = 1; kTaps == 1 && part < own.parts; ++part) {
        add_span(pixels + (part * own.part_step), weights + (part * own.channels), own.inside[part]);
      }
    }

    const auto along = [&](auto* place, std::int64_t stride, const auto& work) {
      unrolled<kNeighbours>([&](auto p) {
        if (kIsWhole || p < own.count) {
          work(sums[p], place);
        }
        place += stride;
        keep_in_register(place);
      });
    };
    const Floats scale = store.scale == nullptr ? Floats(1) : lanes.load(store.scale + channel);
    const Floats shift = store.shift == nullptr ? Floats(0) : lanes.load(store.shift + channel);
    unrolled<kNeighbours>([&](auto p) { sums[p] = at::vec::fmadd(sums[p], scale, shift); });
    if (store.residual != nullptr) {
      along(store.residual + channel, store.residual_stride,
            [&](Floats& sum, const float* place) { sum = sum + lanes.load(place); });
    }
    if (has_limits) {
      unrolled<kNeighbours>([&](auto p) { sums[p] = at::vec::clamp(sums[p], Floats(store.low), Floats(store.high)); });
    }
    along(store.data + channel, store.stride, [&](const Floats& sum, float* place) { lanes.store(sum, place); });
  });
}

/// A window of another width, stride or dilation than those that are compiled goes through <1, 1> column by column.
template <int kTaps, int kStride>
void convolve_lines(const Pixels& input, const Window& window, const float* weights, Lines lines, const Store& store) {
  constexpr int kSpan = ((kNeighbours - 1) * kStride) + kTaps;
  constexpr unsigned kMiddle = (1U << (kSpan - (kTaps / 2))) - (1U << (kTaps / 2));
  const std::int64_t pitch = window.stride[1] / kStride;
  std::array<unsigned, kWidestDepthwiseWindow> inside{};
  Neighbours own{nullptr,
                 nullptr,
                 input.channels,
                 0,
                 window.dilation[0] * input.line_stride,
                 pitch * input.pixel_stride,
                 window.size[1] * input.channels,
                 0,
                 kTaps == 1 ? window.size[1] : 1,
                 window.dilation[1] * input.pixel_stride,
                 inside.data()};
  for (std::int64_t line = lines.first; line < lines.end; ++line) {
    const WindowLine place = window_line(input, window, line);
    own.weights = weights + (place.steps.first * own.weight_step);
    own.lines = place.steps.end - place.steps.first;
    for (std::int64_t x = 0; x < window.result[1]; x += kNeighbours) {
      const std::int64_t left = (x * window.stride[1]) - window.padding[1];
      for (std::int64_t part = 0; part < own.parts; ++part) {
        const Steps steps = steps_inside(left + (part * window.dilation[1]), kSpan, pitch, input.width);
        inside[part] = (1U << steps.end) - (1U << steps.first);
      }
      own.input = input.data + (place.offset + (place.steps.first * own.line_step) + (left * input.pixel_stride));
      own.count = window.result[1] - x;
      const std::int64_t row = ((line - lines.first) * window.result[1]) + x;
      Store part = store;
      part.data += row * store.stride;
      part.residual += store.residual == nullptr ? 0 : row * store.residual_stride;
      own.upcoming_input = own.input + (own.lines * own.line_step);
      own.upcoming_result = part.data + (window.result[1] * store.stride);
      if (kTaps > 1 && own.count >= kNeighbours && (inside[0] & kMiddle) == kMiddle) {
        convolve_neighbours<kTaps, kStride, (kTaps > 1)>(own, part);
      } else {
        convolve_neighbours<kTaps, kStride, false>(own, part);
      }
    }
  }
}

inline void convolve_depthwise(const Pixels& input, const Window& window, const float* weights, Lines lines,
                               const Store& store) {
  auto convolve = &convolve_lines<1, 1>;
  if (window.dilation[1] == 1 && window.stride[1] <= 2) {
    const bool halves = window.stride[1] == 2;
    if (window.size[1] == 3) {
      convolve = halves ? &convolve_lines<3, 2> : &convolve_lines<3, 1>;
    } else if (window.size[1] == 5) {
      convolve = halves ? &convolve_lines<5, 2> : &convolve_lines<5, 1>;
    } else if (window.size[1] == 7 && !halves) {
      convolve = &convolve_lines<7, 1>;
    }
  }
  convolve(input, window, weights, lines, store);
}

/// Pools kVectors vectors of channels over `height` lines of `width` pixels.
template <bool kIsMaximum, int kVectors, class Lanes>
C10_ALWAYS_INLINE void pool_window(const float* first, Steps lines, std::int64_t line_step, Steps pixels,
                                   std::int64_t pixel_step, float share, Lanes lanes, float* result) {
  std::array<Floats, kVectors> totals;
  unrolled<kVectors>([&](auto v) { totals[v] = Floats(kIsMaximum ? -std::numeric_limits<float>::infinity() : 0); });
  for (std::int64_t y = 0; y < lines.end - lines.first; ++y) {
    for (std::int64_t x = 0; x < pixels.end - pixels.first; ++x) {
      unrolled<kVectors>([&](auto v) {
        const Floats pixel = lanes.load(first + (y * line_step) + (x * pixel_step) + (v * kLanes));
        totals[v] = kIsMaximum ? at::vec::maximum(totals[v], pixel) : totals[v] + pixel;
      });
    }
  }
  unrolled<kVectors>([&](auto v) { lanes.store(totals[v] * Floats(share), result + (v * kLanes)); });
}

template <bool kIsMaximum>
[[gnu::flatten]] void pool_lines(const Pixels& input, const Window& window, Pooling pooling, Lines lines,
                                 const Store& store) {
  constexpr int kVectors = 4;
  const std::int64_t line_step = window.dilation[0] * input.line_stride;
  const std::int64_t pixel_step = window.dilation[1] * input.pixel_stride;
  float* result = store.data;
  for (std::int64_t line = lines.first; line < lines.end; ++line) {
    const WindowLine place = window_line(input, window, line);
    for (std::int64_t x = 0; x < window.result[1]; ++x, result += store.stride) {
      const std::int64_t left = (x * window.stride[1]) - window.padding[1];
      const Steps pixels = steps_inside(left, window.size[1], window.dilation[1], input.width);
      const std::int64_t count = pooling == Pooling::kMean
                                     ? (place.steps.end - place.steps.first) * (pixels.end - pixels.first)
                                     : std::min(window.size[0], input.height + window.padding[0] - place.top) *
                                           std::min(window.size[1], input.width + window.padding[1] - left);
      const float share = kIsMaximum ? 1 : 1 / static_cast<float>(count);
      const float* const first = input.data + (place.offset + (place.steps.first * line_step) +
                                               (left * input.pixel_stride) + (pixels.first * pixel_step));
      std::int64_t done = 0;
      for (; done + (kVectors * kLanes) <= input.channels; done += kVectors * kLanes) {
        pool_window<kIsMaximum, kVectors>(first + done, place.steps, line_step, pixels, pixel_step, share, AllLanes(),
                                          result + done);
      }
      by_vectors(input.channels - done, [&](std::int64_t at, auto lanes) {
        pool_window<kIsMaximum, 1>(first + done + at, place.steps, line_step, pixels, pixel_step, share, lanes,
                                   result + done + at);
      });
    }
  }
}

inline void pool(const Pixels& input, const Window& window, Pooling pooling, Lines lines, const Store& store) {
  (pooling == Pooling::kMaximum ? pool_lines<true> : pool_lines<false>)(input, window, pooling, lines, store);
}

}  // namespace cleave::CPU_CAPABILITY
