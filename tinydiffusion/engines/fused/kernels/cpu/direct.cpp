// Direct convolution as a matmul over gathered pixels. A linear layer is its 1x1 case.
#include "convolution.h"

namespace {

constexpr idx BLOCK_ROWS = 96, BLOCK_COLUMNS = 640;  // with their sums, within a 512 kB cache
constexpr idx PITCH = DEPTH + 16;                    // keeps the rows in different cache sets

// Entries `first` onwards of an output pixel's row of inputs, which is ordered by tap.
void gather(const Convolution& c, idx row, idx first, idx count, float* to) {
    idx x = row % c.output_width, line = row / c.output_width;
    idx y = line % c.output_height, image = line / c.output_height;
    for (idx tap = first / c.channels, channel = first % c.channels; count; ++tap, channel = 0) {
        idx part = std::min(count, c.channels - channel);
        const float* from = pixel(c, image, y * c.stride - c.padding + tap / c.kernel,
                                  x * c.stride - c.padding + tap % c.kernel);
        fetch(c, from, image, channel, part, to);
        to += part, count -= part;
    }
}

struct Block {
    idx first_row, rows, first_panel, panels;
};

void multiply(const Convolution& c, Block block, float* gathered, float* partial) {
    const idx total = c.kernel * c.kernel * c.channels, most = even_part(total, DEPTH);
    const float* bias[BLOCK_ROWS];
    for (idx r = 0; r < block.rows; ++r) {
        idx image = (block.first_row + r) / (c.output_height * c.output_width);
        bias[r] = c.bias + image * c.bias_pitch;
    }
    for (idx k = 0; k < total; k += most) {
        const idx depth = std::min(most, total - k);
        const bool last = k + depth == total;
        for (idx r = 0; r < block.rows; ++r)
            gather(c, block.first_row + r, k, depth, gathered + r * PITCH);
        for (idx p = 0; p < block.panels; ++p) {
            const idx panel = block.first_panel + p;
            const float* weights = c.weights + (panel * total + k) * PANEL;
            const float* next = p + 1 < block.panels
                                    ? weights + total * PANEL
                                    : c.weights + (block.first_panel * total + k + depth) * PANEL;
            float* kept = partial + p * block.rows * PANEL;
            const PanelOutput output(c, block.first_row, panel);

            auto start = [&](idx r, vec* sums) INLINED {
                load_row(k ? kept + r * PANEL : bias[r] + panel * PANEL, sums);
                if (last) output.prefetch(r);
            };
            auto finish = [&](idx r, vec* sums) INLINED { store_row(kept + r * PANEL, sums); };
            matmul(block.rows, gathered, PITCH, weights, depth, start, finish,
                    Prefetch(next, depth * PANEL, block.rows, depth));
            for (idx r = 0; last && r < block.rows; ++r) output.write(r, kept + r * PANEL);
        }
    }
}

}  // namespace

extern "C" idx panel_width() { return PANEL; }

// For one panel and one tap or position.
extern "C" idx packed_bytes(idx channels) { return 4 * channels * PANEL; }

// From torch's [filters][channels][taps] to [panel][tap][channel][PANEL].
extern "C" void pack_direct(const float* weights, idx filters, idx channels, idx taps, idx gated,
                            float* packed, idx threads) {
#pragma omp parallel for num_threads(threads)
    for (idx panel = 0; panel < ceil_div(filters, PANEL); ++panel)
        for (idx channel = 0; channel < channels; ++channel)
            gather_weights(weights, filters, channels, taps, gated, panel, channel,
                           packed + (panel * taps * channels + channel) * PANEL, channels * PANEL);
}

extern "C" void convolve_direct(const Convolution* convolution) {
    const Convolution c = *convolution;
    const idx rows = c.batch * c.output_height * c.output_width;
    const idx panels = ceil_div(c.filters, PANEL);
    const idx block_rows = round_up(even_part(rows, BLOCK_ROWS), ROWS);
    const idx down = ceil_div(rows, block_rows);
    // With few rows, narrower blocks give every thread several to work on.
    const idx widest = std::min(BLOCK_COLUMNS / PANEL, ceil_div(panels * down, 4 * c.threads));
    const idx block_panels = even_part(panels, widest), across = ceil_div(panels, block_panels);
#pragma omp parallel num_threads(c.threads)
    {
        Scratch gathered(BLOCK_ROWS * PITCH), partial(BLOCK_ROWS * BLOCK_COLUMNS);
#pragma omp for schedule(dynamic)
        for (idx task = 0; task < down * across; ++task) {
            // Whichever of the two operands is the larger is read from memory only once.
            bool tall = rows > c.filters;
            idx row = (tall ? task / across : task % down) * block_rows;
            idx panel = (tall ? task % across : task / down) * block_panels;
            Block block{row, std::min(block_rows, rows - row), panel,
                        std::min(block_panels, panels - panel)};
            multiply(c, block, gathered, partial);
        }
    }
}
