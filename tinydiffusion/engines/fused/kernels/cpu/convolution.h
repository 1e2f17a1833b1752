// A convolution with its neighbours folded in. Pictures are [batch][height][width][channels].
#pragma once

#include "product.h"

// native.py mirrors this layout.
struct Convolution {
    const float* input;
    const float* scale;  // [batch][channels]: with `shift`, a normalisation of the input; or null
    const float* shift;
    const float* weights;   // packed
    const float* bias;      // [batch][filters, rounded up to a panel]
    const float* residual;  // added to the output, which it may be; or null
    float* output;
    idx batch, input_height, input_width, channels;
    idx height, width;  // of the input after nearest-neighbour upsampling
    idx output_height, output_width, filters;
    idx kernel, stride, padding;
    idx silu;   // after the normalisation
    idx gated;  // each panel holds values, then the gates of a GEGLU; direct convolution only
    idx threads;
};

INLINE idx nearest(idx position, idx from, idx to) {
    return from == to ? position : std::min<idx>(position * (float(from) / to), from - 1);
}

// The stored pixel behind a position of the padded, upsampled input; null in the padding.
INLINE const float* pixel(const Convolution& c, idx image, idx y, idx x) {
    if (y < 0 || x < 0 || y >= c.height || x >= c.width) return nullptr;
    y = nearest(y, c.input_height, c.height), x = nearest(x, c.input_width, c.width);
    return c.input + ((image * c.input_height + y) * c.input_width + x) * c.channels;
}

// Some channels of a pixel, as the filters see them.
INLINE void fetch(const Convolution& c, const float* pixel, idx image, idx first, idx count,
                  float* to) {
    if (!pixel) return void(std::fill_n(to, count, 0.f));
    const float* from = pixel + first;
    auto apply = [&](auto value) INLINED {
        idx i = 0;
        for (; i + LANES <= count; i += LANES) store(to + i, value(i, LANES));
        if (i < count) store(to + i, value(i, count - i), count - i);
    };
    if (!c.scale) return apply([&](idx i, idx n) INLINED { return load(from + i, n); });
    const float* scale = c.scale + image * c.channels + first;
    const float* shift = c.shift + image * c.channels + first;
    auto normalised = [&](idx i, idx n) INLINED {
        return load(from + i, n) * load(scale + i, n) + load(shift + i, n);
    };
    if (!c.silu) return apply(normalised);
    apply([&](idx i, idx n) INLINED { return silu(normalised(i, n)); });
}

// Gathers one input channel's `taps` weights for a panel of filters. Filters past the end are 0.
template <class Filter>
INLINE void gather_weights(const float* weights, idx channels, idx taps, idx channel,
                           Filter filter_at, float* to, idx tap_stride) {
    for (idx column = 0; column < PANEL; ++column) {
        idx filter = filter_at(column);
        for (idx tap = 0; tap < taps; ++tap)
            to[tap * tap_stride + column] =
                filter < 0 ? 0 : weights[(filter * channels + channel) * taps + tap];
    }
}
