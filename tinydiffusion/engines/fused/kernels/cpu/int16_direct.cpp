// Direct convolution in int16. A linear layer is its 1x1 case.
//
// Each input pixel is normalised and quantised once. The matmul then reads its taps in place.
#include <vector>

#include "convolution.h"
#include "int16.h"

namespace {

constexpr idx MOST_ROWS = 192, LEAST_ROWS = 48;
constexpr idx BLOCK_BYTES = 256 << 10;  // of a block's input, which stays in the second-level cache

// A quantised pixel is its words, then a scale for each slice.
struct Pixels {
    Slices slices;
    idx scales, pitch;

    explicit Pixels(idx channels)
        : slices(channels),
          scales(slices.padded / 2),
          pitch(round_up(scales + slices.count, 16) | 16) {}  // odd lines spread the cache sets
};

void layer_norm(const Convolution& c, const float* from, float* to) {
    const idx channels = c.channels;
    vec sum = {}, squares = {};
    for (idx i = 0; i < channels; i += LANES) sum += load(from + i, channels - i);
    const float mean = sum_of_lanes(sum) / channels;
    // `to` ends in zeros, which partial stores leave alone.
    for (idx i = 0; i < channels; i += LANES)
        store(to + i, load(from + i, channels - i) - mean, channels - i);
    for (idx i = 0; i < channels; i += LANES) squares += load(to + i) * load(to + i);
    const float inverse = 1 / std::sqrt(sum_of_lanes(squares) / channels + float(c.layer_norm_eps));
    for (idx i = 0; i < channels; i += LANES)
        store(to + i, load(to + i) * inverse * load(c.scale + i, channels - i) +
                          load(c.shift + i, channels - i));
}

// `row` has room for the padded channels, and zeros in the padding.
void quantise_pixels(const Convolution& c, const Pixels& layout, idx first, idx count, float* row,
                     float* to) {
    const Slices slices = layout.slices;
    for (idx p = first; p < first + count; ++p, to += layout.pitch) {
        const float* from = c.input + p * c.channels;
        for (idx i = 0; i < c.channels; i += 16) __builtin_prefetch(from + 2 * c.channels + i, 0, 2);
        if (c.layer_norm_eps > 0) {
            layer_norm(c, from, row);
            from = row;
        } else if (c.scale || c.channels < slices.padded) {
            fetch(c, from, p / (c.input_height * c.input_width), 0, c.channels, row);
            from = row;
        }
        for (idx s = 0; s < slices.count; ++s) {
            const float* part = from + s * slices.length;
            const idx size = slices.size(s);
            vec low = {}, high = {};
            for (idx i = 0; i < size; i += 2 * LANES) {
                low += load(part + i) * load(part + i);
                high += load(part + i + LANES) * load(part + i + LANES);
            }
            to[layout.scales + s] = quantise(part, size, low + high, to + s * slices.length / 2);
        }
    }
}

struct Block {
    idx first_row, rows, first_panel, panels;
};

// `taps` is [tap][MOST_ROWS]: the quantised pixel that each row reads.
void multiply(const Convolution& c, const Pixels& layout, Block block, const float* const* taps) {
    const Slices slices = layout.slices;
    const idx tap_count = c.kernel * c.kernel;
    alignas(64) float partial[MOST_ROWS * PANEL];
    const float* bias[MOST_ROWS];
    for (idx r = 0; r < block.rows; ++r)
        bias[r] = c.bias + (block.first_row + r) / (c.output_height * c.output_width) * c.bias_pitch;
    const float* weights = c.weights + block.first_panel * tap_count * slices.panel_floats();
    for (idx panel = block.first_panel; panel < block.first_panel + block.panels; ++panel) {
        const PanelOutput output(c, block.first_row, panel);
        for (idx part = 0; part < tap_count * slices.count; ++part) {
            const idx s = part % slices.count, depth = slices.size(s) / 2;
            const idx offset = s * slices.length / 2, scale_at = layout.scales + s;
            const bool last = part + 1 == tap_count * slices.count;
            const float* const* pixels = taps + part / slices.count * MOST_ROWS;
            const float *scales = weights + depth * PANEL, *next = scales + PANEL;
            auto row_at = [&](idx r) INLINED {
                if (last) output.prefetch(r);
                return pixels[r] + offset;
            };
            auto finish = [&](idx r, const words* sums) INLINED {
                const float* before = part ? partial + r * PANEL : bias[r] + panel * PANEL;
                const vec scale = splat(pixels[r][scale_at]);
                UNROLL for (int v = 0; v < PANEL; v += LANES)
                    store(partial + r * PANEL + v,
                          to_floats(sums[v / LANES]) * load(scales + v) * scale + load(before + v));
            };
            auto after = [&](idx first, idx count) INLINED {
                for (idx r = first; last && r < first + count; ++r)
                    output.write(r, partial + r * PANEL);
            };
            int16_matmul(block.rows, row_at, weights, depth, finish, after,
                         prefetch_during(next, next - weights, block.rows, depth));
            weights = next;
        }
    }
}

// Each thread quantises a block of rows, and takes it through every filter while it is in the cache.
void convolve_by_rows(const Convolution& c, const Pixels& layout, idx rows, idx block_rows) {
#pragma omp parallel num_threads(c.threads)
    {
        Scratch row(layout.slices.padded), quantised(block_rows * layout.pitch);
        std::fill_n(&row[0], layout.slices.padded, 0.f);
        const float* pixels[MOST_ROWS];
        for (idx r = 0; r < block_rows; ++r) pixels[r] = quantised + r * layout.pitch;
#pragma omp for schedule(dynamic) nowait
        for (idx first = 0; first < rows; first += block_rows) {
            const idx count = std::min(block_rows, rows - first);
            quantise_pixels(c, layout, first, count, row, quantised);
            multiply(c, layout, {first, count, 0, ceil_div(c.filters, PANEL)}, pixels);
        }
    }
}

// The whole input is quantised first, since several blocks read each pixel.
void convolve_shared(const Convolution& c, const Pixels& layout, idx rows, idx block_rows) {
    const idx inputs = c.batch * c.input_height * c.input_width;
    const idx panels = ceil_div(c.filters, PANEL), down = ceil_div(rows, block_rows);
    const idx block_panels = std::min(panels, ceil_div(panels * down, 16 * c.threads));
    const idx across = ceil_div(panels, block_panels);
    Scratch quantised((inputs + 1) * layout.pitch);
    float* padding = quantised + inputs * layout.pitch;
    std::fill_n(padding, layout.pitch, 0.f);
#pragma omp parallel num_threads(c.threads)
    {
        Scratch row(layout.slices.padded);
        std::fill_n(&row[0], layout.slices.padded, 0.f);
#pragma omp for
        for (idx first = 0; first < inputs; first += 8)
            quantise_pixels(c, layout, first, std::min<idx>(8, inputs - first), row,
                            quantised + first * layout.pitch);
        std::vector<const float*> taps(c.kernel * c.kernel * MOST_ROWS);
        idx found = -1;  // the first row of the block whose taps these are
#pragma omp for schedule(dynamic) nowait
        for (idx task = 0; task < down * across; ++task) {
            const idx first = task / across * block_rows, panel = task % across * block_panels;
            const idx count = std::min(block_rows, rows - first);
            for (idx r = 0; found != first && r < count; ++r) {
                const idx x = (first + r) % c.output_width, line = (first + r) / c.output_width;
                const idx y = line % c.output_height, image = line / c.output_height;
                for (idx i = 0; i < c.kernel; ++i)
                    for (idx j = 0; j < c.kernel; ++j) {
                        const idx p = pixel_number(c, image, y * c.stride - c.padding + i,
                                                   x * c.stride - c.padding + j);
                        taps[(i * c.kernel + j) * MOST_ROWS + r] =
                            p < 0 ? padding : quantised + p * layout.pitch;
                    }
            }
            found = first;
            multiply(c, layout, {first, count, panel, std::min(block_panels, panels - panel)},
                     taps.data());
        }
    }
}

}  // namespace

extern "C" idx panel_width() { return PANEL; }

extern "C" const char* instructions() { return INSTRUCTIONS; }

// For one panel and one tap or position.
extern "C" idx packed_bytes(idx channels) { return 4 * Slices(channels).panel_floats(); }

// From torch's [filters][channels][taps] to [panel][tap], each as `quantise_panel` leaves it.
extern "C" void pack_direct(const float* weights, idx filters, idx channels, idx taps, idx gated,
                            float* packed, idx threads) {
    const idx per_tap = Slices(channels).panel_floats();
#pragma omp parallel num_threads(threads)
    {
        Scratch gathered(taps * channels * PANEL);
#pragma omp for
        for (idx panel = 0; panel < ceil_div(filters, PANEL); ++panel) {
            for (idx channel = 0; channel < channels; ++channel)
                gather_weights(weights, filters, channels, taps, gated, panel, channel,
                               gathered + channel * PANEL, channels * PANEL);
            for (idx tap = 0; tap < taps; ++tap)
                quantise_panel(gathered + tap * channels * PANEL, channels,
                               packed + (panel * taps + tap) * per_tap);
        }
    }
}

extern "C" void convolve_direct(const Convolution* convolution) {
    const Convolution c = *convolution;
    const Pixels layout(c.channels);
    const idx rows = c.batch * c.output_height * c.output_width;
    const idx fitting = BLOCK_BYTES / (4 * layout.pitch) / ROWS * ROWS;
    const idx most = std::clamp(fitting, c.kernel > 1 ? MOST_ROWS : LEAST_ROWS, MOST_ROWS);
    const bool pointwise = c.kernel == 1 && c.stride == 1 && c.padding == 0 &&
                           c.height == c.input_height && c.width == c.input_width;
    if (pointwise && rows >= 4 * most * c.threads) {
        const idx blocks = round_up(ceil_div(rows, most), c.threads);
        return convolve_by_rows(c, layout, rows, round_up(ceil_div(rows, blocks), ROWS));
    }
    convolve_shared(c, layout, rows, round_up(even_part(rows, std::max<idx>(most, 132)), ROWS));
}
