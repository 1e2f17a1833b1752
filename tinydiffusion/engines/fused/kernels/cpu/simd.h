// Vectors as wide as the machine's, in the extension that GCC and Clang share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifndef LANES  // the tests set it, to check widths that their machine lacks
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#ifndef VECTORS  // in a row of a panel; four need 32 registers
#if defined(__aarch64__) || (defined(INT16) && LANES == 16)
#define VECTORS 4
#else
#define VECTORS 2
#endif
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using idx = int64_t;
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));

INLINE idx ceil_div(idx a, idx b) { return (a + b - 1) / b; }
INLINE idx round_up(idx a, idx b) { return ceil_div(a, b) * b; }
// The length of each part when `total` is cut into equal parts of at most `most`.
INLINE idx even_part(idx total, idx most) { return ceil_div(total, ceil_div(total, most)); }

template <class Body, int... I>
INLINE void each(Body body, std::integer_sequence<int, I...>) {
    (body(std::integral_constant<int, I>{}), ...);
}

// A loop that is unrolled before the compiler decides which arrays can live in registers.
template <int COUNT, class Body>
INLINE void each(Body body) {
    each(body, std::make_integer_sequence<int, COUNT>{});
}

INLINE vec splat(float x) { return x - vec{}; }

INLINE vec load(const float* from) {
    vec x;
    std::memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float* to, vec x) { std::memcpy(to, &x, sizeof x); }

// These two touch only the first `count` floats, where that is fewer than a vector.
INLINE vec load(const float* from, idx count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
#if defined(__AVX512F__) && LANES == 16
    return (vec)_mm512_maskz_loadu_ps((1u << std::max<idx>(count, 0)) - 1, from);
#else
    float part[LANES] = {};
    for (idx i = 0; i < count; ++i) part[i] = from[i];
    return load(part);
#endif
}

INLINE void store(float* to, vec x, idx count) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, x);
#if defined(__AVX512F__) && LANES == 16
    _mm512_mask_storeu_ps(to, (1u << std::max<idx>(count, 0)) - 1, (__m512)x);
#else
    float part[LANES];
    store(part, x);
    for (idx i = 0; i < count; ++i) to[i] = part[i];
#endif
}

INLINE float sum_of_lanes(vec x) {
    typedef float four __attribute__((vector_size(16)));
    four parts[LANES / 4];
    std::memcpy(parts, &x, sizeof x);
    UNROLL for (int half = LANES / 8; half; half /= 2)
        UNROLL for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// The same value, of which the compiler knows nothing.
template <class Vector>
INLINE Vector opaque(Vector x) {
#if (defined(__AVX512F__) && LANES == 16) || (defined(__AVX__) && LANES == 8) || \
    (defined(__SSE2__) && LANES == 4)
    asm volatile("" : "+v"(x));
#elif defined(__aarch64__) && LANES == 4
    asm volatile("" : "+w"(x));
#else
    asm volatile("" : "+m"(x));
#endif
    return x;
}

// A NaN in `x` comes through, so that a broken model still shows as one.
INLINE vec at_least(vec x, vec low) { return low > x ? low : x; }

constexpr float LOG2_E = 1.44269504f;

// 2^x for x below 100, to 2e-7. It stops at 2^-80, well short of the slow denormal numbers.
INLINE vec power_of_two(vec x) {
    constexpr float ROUNDER = 12582912.f + 127;  // leaves the biased exponent in the low bits
    x = at_least(x, splat(-80));
    vec whole = x + ROUNDER, f = x - (whole - ROUNDER);
    vec p = ((f * 1.32764720e-3f + 9.67554133e-3f) * f + 5.55071327e-2f) * f + 2.40221197e-1f;
    return ((p * f + 6.93146967e-1f) * f + 1.00000007f) * (vec)((bits)whole << 23);
}

INLINE vec silu(vec x) { return x / (1 + power_of_two(at_least(x, splat(-55)) * -LOG2_E)); }

// The exact GELU, with erfc from Abramowitz and Stegun, formula 7.1.26.
INLINE vec gelu(vec x) {
    vec size = (vec)((bits)x & 0x7fffffffu), t = 1 / (1 + size * 0.231641888f);
    vec p = ((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
    vec erfc = (p * t + 0.254829592f) * t * power_of_two(x * x * (-0.5f * LOG2_E));
    return at_least(x, vec{}) - 0.5f * size * erfc;
}

class Scratch {
   public:
    explicit Scratch(idx floats)
        : data(static_cast<float*>(operator new(4 * floats, std::align_val_t{64}))) {}
    Scratch(const Scratch&) = delete;
    ~Scratch() { operator delete(data, std::align_val_t{64}); }
    operator float*() const { return data; }

   private:
    float* data;
};
