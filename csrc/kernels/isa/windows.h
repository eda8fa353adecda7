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

/// Computes kPixels neighbours at once, so that a pixel that is loaded serves up to kTaps of them. A window of another
/// width, stride or dilation goes through <1, 1> column by column.
template <int kTaps, int kStride>
[[gnu::flatten]] void convolve_lines(const Pixels& input, const Window& window, const float* weights, Lines lines, const Store& store) {
  constexpr int kPixels = 7;
  constexpr int kSpan = ((kPixels - 1) * kStride) + kTaps;
  const std::int64_t channels = input.channels;
  const std::int64_t parts = kTaps == 1 ? window.size[1] : 1;
  const std::int64_t pitch = window.stride[1] / kStride;
  const std::int64_t pixel_step = pitch * input.pixel_stride;
  for (std::int64_t line = lines.first; line < lines.end; ++line) {
    const WindowLine place = window_line(input, window, line);
    for (std::int64_t x = 0; x < window.result[1]; x += kPixels) {
      const std::int64_t left = (x * window.stride[1]) - window.padding[1];
      std::array<unsigned, kTaps == 1 ? kWidestDepthwiseWindow : 1> inside;  // A bit for each pixel of the span.
      for (std::int64_t part = 0; part < parts; ++part) {
        const Steps steps = steps_inside(left + (part * window.dilation[1]), kSpan, pitch, input.width);
        inside[part] = (1U << steps.end) - (1U << steps.first);
      }
      const std::int64_t count = window.result[1] - x;
      const std::int64_t first_row = ((line - lines.first) * window.result[1]) + x;
      by_vectors(channels, [&](std::int64_t channel, auto lanes) {
        std::array<Floats, kPixels> sums;
        unrolled<kPixels>([&](auto p) { sums[p] = Floats(0); });
        for (std::int64_t y = place.steps.first; y < place.steps.end; ++y) {
          for (std::int64_t part = 0; part < parts; ++part) {
            std::array<Floats, kTaps> taps;
            const float* const own = weights + (((y * window.size[1]) + part) * channels) + channel;
            unrolled<kTaps>([&](auto t) { taps[t] = lanes.load(own + (t * channels)); });
            std::int64_t at = place.offset + (y * window.dilation[0] * input.line_stride) +
                              ((left + (part * window.dilation[1])) * input.pixel_stride) + channel;
            const unsigned mask = inside[part];
            unrolled<kSpan>([&](auto j) {
              if ((mask & (1U << j)) != 0) [[likely]] {
                const Floats pixel = lanes.load(input.data + at);
                unrolled<kPixels>([&](auto p) {
                  constexpr int kTap = decltype(j)::value - (p * kStride);
                  if constexpr (kTap >= 0 && kTap < kTaps) {
                    sums[p] = at::vec::fmadd(pixel, taps[kTap], sums[p]);
                  }
                });
              }
              at += pixel_step;
            });
          }
        }
        const ColumnStore finish(store, channel, lanes);
        unrolled<kPixels>([&](auto p) {
          if (p < count) {
            finish(first_row + p, sums[p]);
          }
        });
      });
    }
  }
}

inline void convolve_depthwise(const Pixels& input, const Window& window, const float* weights, Lines lines, const Store& store) {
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
C10_ALWAYS_INLINE void pool_window(const float* first, Steps lines, std::int64_t line_step, Steps pixels, std::int64_t pixel_step,
                                   float share, Lanes lanes, float* result) {
  std::array<Floats, kVectors> totals;
  unrolled<kVectors>([&](auto v) { totals[v] = Floats(kIsMaximum ? -std::numeric_limits<float>::infinity() : 0); });
  for (std::int64_t y = 0; y < lines.end - lines.first; ++y) {
    std::array<Floats, kVectors> sums;  // Of one line, which keeps the rounding of a large image's mean small.
    unrolled<kVectors>([&](auto v) { sums[v] = Floats(0); });
    for (std::int64_t x = 0; x < pixels.end - pixels.first; ++x) {
      unrolled<kVectors>([&](auto v) {
        const Floats pixel = lanes.load(first + (y * line_step) + (x * pixel_step) + (v * kLanes));
        if constexpr (kIsMaximum) {
          totals[v] = at::vec::maximum(totals[v], pixel);
        } else {
          sums[v] = sums[v] + pixel;
        }
      });
    }
    if constexpr (!kIsMaximum) {
      unrolled<kVectors>([&](auto v) { totals[v] = totals[v] + sums[v]; });
    }
  }
  unrolled<kVectors>([&](auto v) { lanes.store(totals[v] * Floats(share), result + (v * kLanes)); });
}

template <bool kIsMaximum>
[[gnu::flatten]] void pool_lines(const Pixels& input, const Window& window, Pooling pooling, Lines lines, const Store& store) {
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
      const float* const first =
          input.data + (place.offset + (place.steps.first * line_step) + (left * input.pixel_stride) + (pixels.first * pixel_step));
      std::int64_t done = 0;
      for (; done + (kVectors * kLanes) <= input.channels; done += kVectors * kLanes) {
        pool_window<kIsMaximum, kVectors>(first + done, place.steps, line_step, pixels, pixel_step, share, AllLanes(), result + done);
      }
      by_vectors(input.channels - done, [&](std::int64_t at, auto lanes) {
        pool_window<kIsMaximum, 1>(first + done + at, place.steps, line_step, pixels, pixel_step, share, lanes, result + done + at);
      });
    }
  }
}

inline void pool(const Pixels& input, const Window& window, Pooling pooling, Lines lines, const Store& store) {
  (pooling == Pooling::kMaximum ? pool_lines<true> : pool_lines<false>)(input, window, pooling, lines, store);
}

}  // namespace cleave::CPU_CAPABILITY
