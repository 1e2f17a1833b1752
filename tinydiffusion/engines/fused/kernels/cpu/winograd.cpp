// Winograd's F(4x4, 3x3), after Lavin and Gray (2015): 36 products for 16 pixels instead of 144.
//
// A block of tiles is transformed, multiplied and transformed back while it is in the cache.
// Where the input was upsampled by exactly 2, its repeated pixels cancel in the third row and
// column of each transformed tile, which leaves 25 products.
#include "convolution.h"

extern "C" int omp_get_thread_num();  // a Mac has the runtime inside torch, but not its header

namespace {

constexpr idx BLOCK_TILES = 48, BLOCK_FILTERS = 64;  // their sums fill a 512 kB cache

INLINE void transform_filter(vec a, vec b, vec c, vec* to) {
    vec outer = (a + c) * (-1.f / 6), inner = a * (1.f / 24) + c * (1.f / 6);
    to[0] = a * 0.25f;
    to[1] = outer - b * (1.f / 6);
    to[2] = outer + b * (1.f / 6);
    to[3] = inner + b * (1.f / 12);
    to[4] = inner - b * (1.f / 12);
    to[5] = c;
}

template <class Get, class Put>
INLINE void transform_input(Get get, Put put) {
    vec d0 = get(0), d1 = get(1), d2 = get(2), d3 = get(3), d4 = get(4), d5 = get(5);
    vec even = d4 - 4 * d2, odd = d3 - 4 * d1, near = d4 - d2, far = d3 - d1;
    put(0, 4 * d0 - 5 * d2 + d4);
    put(1, even + odd);
    put(2, even - odd);
    put(3, near + 2 * far);
    put(4, near - 2 * far);
    put(5, 4 * d1 - 5 * d3 + d5);
}

template <class Get, class Put>
INLINE void transform_output(Get get, Put put) {
    vec m1 = get(1), m2 = get(2), m3 = get(3), m4 = get(4);
    vec sum = m1 + m2, difference = m1 - m2, wide_sum = m3 + m4, wide_difference = m3 - m4;
    put(0, get(0) + sum + wide_sum);
    put(1, difference + 2 * wide_difference);
    put(2, sum + 4 * wide_sum);
    put(3, difference + 8 * wide_difference + get(5));
}

// Which of a transformed tile's SIDE * SIDE stored positions holds row i, column j; or -1.
template <int SIDE>
constexpr int position(int i, int j) {
    if (SIDE == 6) return i * 6 + j;
    return i == 2 || j == 2 ? -1 : (i - (i > 2)) * 5 + j - (j > 2);
}

struct Tile {
    idx image, y, x;

    Tile(const Convolution& c, idx number) {
        idx across = ceil_div(c.width, 4), down = ceil_div(c.height, 4);
        image = number / (across * down), y = number / across % down * 4, x = number % across * 4;
    }
};

// A block's transformed input is [position][slice of the channels][tile][pitch].
struct Layout {
    idx depth, slices, pitch, slice, position;

    Layout(idx channels, idx tiles)
        : depth(round_up(even_part(channels, DEPTH), LANES)),
          slices(ceil_div(channels, depth)),
          pitch(depth % 256 ? depth : depth + 16),
          slice(tiles * pitch),
          position(slices * slice | 16) {}  // an odd number of lines spreads the cache sets
};

// Neighbouring tiles share two columns, so `columns` is a ring of six, each already transformed.
template <int SIDE>
void transform_tiles(const Convolution& c, Layout layout, idx first, idx count, float* columns,
                     float* to) {
    const idx width = round_up(c.channels, LANES), pitch = width | 16;
    for (idx t = 0; t < count; ++t) {
        const Tile tile(c, first + t);
        float* column[6];
        for (int j = 0; j < 6; ++j) column[j] = columns + (tile.x + j) % 6 * 6 * pitch;
        for (int j = t && tile.x ? 2 : 0; j < 6; ++j) {
            float* at = column[j];
            for (int i = 0; i < 6; ++i) {
                const float* from = pixel(c, tile.image, tile.y - 1 + i, tile.x - 1 + j);
                fetch(c, from, tile.image, 0, c.channels, at + i * pitch);
                for (idx k = 0; from && k < c.channels; k += 16)
                    __builtin_prefetch(from + c.channels + k);
            }
            for (idx k = 0; k < width; k += LANES)
                transform_input([&](int i) INLINED { return load(at + i * pitch + k); },
                                [&](int i, vec x) INLINED { store(at + i * pitch + k, x); });
        }
        UNROLL for (int i = 0; i < 6; ++i) {
            if (position<SIDE>(i, 0) < 0) continue;
            for (idx s = 0; s < layout.slices; ++s) {
                const idx offset = i * pitch + s * layout.depth;
                float* row = to + s * layout.slice + t * layout.pitch;
                for (idx k = 0; k < std::min(layout.depth, width - s * layout.depth); k += LANES)
                    transform_input([&](int j) INLINED { return load(column[j] + offset + k); },
                                    [&](int j, vec x) INLINED {
                                        int p = position<SIDE>(i, j);
                                        if (p >= 0) store(row + p * layout.position + k, x);
                                    });
            }
        }
    }
}

// Sums are [tile][panel][position][PANEL], so that the way back reads them in order.
constexpr idx SUMS_PITCH = BLOCK_FILTERS * 36 + 16;

template <int SIDE>
void multiply(const Convolution& c, Layout layout, const float* input, idx tiles, idx first_panel,
              idx panels, float* sums) {
    const idx per_panel = SIDE * SIDE * c.channels * PANEL;
    const float* weights = c.weights + first_panel * per_panel;
    for (idx p = 0; p < SIDE * SIDE; ++p)
        for (idx s = 0; s < layout.slices; ++s) {
            const idx depth = std::min(layout.depth, c.channels - s * layout.depth);
            const float* a = input + p * layout.position + s * layout.slice;
            for (idx panel = 0; panel < panels; ++panel) {
                const float* b = weights + panel * per_panel;
                const float* next = panel + 1 < panels ? b + per_panel : weights + depth * PANEL;
                const idx share = ceil_div(layout.slice + 16, panels);
                float* kept = sums + (panel * SIDE * SIDE + p) * PANEL;
                auto start = [&](idx t, vec* row) INLINED {
                    s ? load_row(kept + t * SUMS_PITCH, row) : clear_row(row);
                };
                auto finish = [&](idx t, vec* row) INLINED {
                    store_row(kept + t * SUMS_PITCH, row);
                };
                product(tiles, a, layout.pitch, b, depth, start, finish,
                        Prefetch(next, depth * PANEL, tiles, depth),
                        Prefetch(a + layout.slice + panel * share, share, tiles, depth));
            }
            weights += depth * PANEL;
        }
}

// Asks for the lines that a tile's output will read and write.
INLINE void prefetch_output(const Convolution& c, Tile tile, idx first, idx filters) {
    for (idx i = 0; i < 4; ++i)
        for (idx j = 0; j < 4; ++j) {
            idx at = ((tile.image * c.height + tile.y + i) * c.width + tile.x + j) * c.filters;
            for (idx f = first; f < first + filters; f += 16) {
                __builtin_prefetch(c.output + at + f, 1);
                if (c.residual) __builtin_prefetch(c.residual + at + f);
            }
        }
}

template <int SIDE>
void write_tiles(const Convolution& c, const float* sums, idx first_tile, idx tiles, idx first,
                 idx filters) {
    for (idx t = 0; t < tiles; ++t) {
        const Tile tile(c, first_tile + t);
        prefetch_output(c, Tile(c, first_tile + t + 1), first, filters);
        const idx rows = c.height - tile.y, columns = c.width - tile.x;
        const idx corner = ((tile.image * c.height + tile.y) * c.width + tile.x) * c.filters;
        for (idx f = 0; f < filters; f += LANES) {
            const float* from = sums + t * SUMS_PITCH + f / PANEL * SIDE * SIDE * PANEL + f % PANEL;
            const vec bias = load(c.bias + tile.image * round_up(c.filters, PANEL) + first + f);
            vec half[4][6];
            UNROLL for (int j = 0; j < 6; ++j) transform_output(
                [&](int i) INLINED {
                    int p = position<SIDE>(i, j);
                    return p < 0 ? vec{} : load(from + p * PANEL);
                },
                [&](int i, vec x) INLINED { half[i][j] = x; });
            for (idx i = 0; i < std::min<idx>(4, rows); ++i)
                transform_output([&](int j) INLINED { return half[i][j]; },
                                 [&](int j, vec x) INLINED {
                                     if (j >= columns) return;
                                     idx at = corner + (i * c.width + j) * c.filters + first + f;
                                     if (c.residual) x += load(c.residual + at, filters - f);
                                     store(c.output + at, x + bias, filters - f);
                                 });
        }
    }
}

template <int SIDE>
void convolve(const Convolution& c) {
    const idx tiles = c.batch * ceil_div(c.height, 4) * ceil_div(c.width, 4);
    // Each round has a block for every thread, unless that would make the blocks too short to pay
    // for reading the weights. Then threads share a block, and split its filters.
    const idx together = std::clamp<idx>(tiles / (BLOCK_TILES * 2 / 3), 1, c.threads);
    const idx per_round = together * BLOCK_TILES;
    const idx rounds = std::max<idx>(1, (tiles + per_round / 2) / per_round);
    const idx block = ceil_div(tiles, rounds * together), sharing = ceil_div(c.threads, together);
    const idx panels = ceil_div(c.filters, PANEL);
    const idx group = even_part(panels, std::min(BLOCK_FILTERS / PANEL, ceil_div(panels, sharing)));
    const idx groups = ceil_div(panels, group), part = ceil_div(block, sharing);
    const Layout layout(c.channels, block);
    const idx per_block = SIDE * SIDE * layout.position;
    Scratch transformed(together * per_block);
#pragma omp parallel num_threads(c.threads)
    {
        const idx ring = 36 * (round_up(c.channels, LANES) | 16);
        Scratch columns(ring), sums(block * SUMS_PITCH);
        std::fill_n(&columns[0], ring, 0.f);
        auto transform = [&](idx slot, idx first, idx skip, idx count) {
            transform_tiles<SIDE>(c, layout, first + skip, count, columns,
                                  transformed + slot * per_block + skip * layout.pitch);
        };
        auto finish = [&](idx slot, idx first, idx count, idx panel) {
            idx some = std::min(group, panels - panel), filter = panel * PANEL;
            multiply<SIDE>(c, layout, transformed + slot * per_block, count, panel, some, sums);
            write_tiles<SIDE>(c, sums, first, count, filter,
                              std::min(some * PANEL, c.filters - filter));
        };
        if (sharing == 1) {
#pragma omp for schedule(dynamic)
            for (idx first = 0; first < tiles; first += block) {
                const idx slot = omp_get_thread_num(), count = std::min(block, tiles - first);
                transform(slot, first, 0, count);
                for (idx g = 0; g < groups; ++g) finish(slot, first, count, g * group);
            }
        } else {
            for (idx start = 0; start < tiles; start += together * block) {
#pragma omp for
                for (idx task = 0; task < together * sharing; ++task) {
                    idx slot = task / sharing, first = start + slot * block;
                    idx skip = task % sharing * part;
                    transform(slot, first, skip,
                              std::min(part, std::min(block, tiles - first) - skip));
                }
#pragma omp for schedule(dynamic)
                for (idx task = 0; task < together * groups; ++task) {
                    idx slot = task / groups, first = start + slot * block;
                    if (first < tiles)
                        finish(slot, first, std::min(block, tiles - first), task % groups * group);
                }
            }
        }
    }
}

template <int SIDE>
void pack(const float* weights, idx filters, idx channels, float* packed, idx threads) {
#pragma omp parallel for num_threads(threads)
    for (idx panel = 0; panel < ceil_div(filters, PANEL); ++panel)
        for (idx channel = 0; channel < channels; ++channel) {
            float taps[9 * PANEL];
            auto filter_at = [&](idx column) {
                return panel * PANEL + column < filters ? panel * PANEL + column : -1;
            };
            gather_weights(weights, channels, 9, channel, filter_at, taps, PANEL);
            float* to = packed + (panel * SIDE * SIDE * channels + channel) * PANEL;
            for (idx f = 0; f < PANEL; f += LANES) {
                auto tap = [&](int i, int j) { return load(taps + (i * 3 + j) * PANEL + f); };
                vec half[3][6], whole[6];
                for (int j = 0; j < 3; ++j)
                    transform_filter(tap(0, j), tap(1, j), tap(2, j), half[j]);
                for (int i = 0; i < 6; ++i) {
                    transform_filter(half[0][i], half[1][i], half[2][i], whole);
                    for (int j = 0; j < 6; ++j)
                        if (int p = position<SIDE>(i, j); p >= 0)
                            store(to + p * channels * PANEL + f, whole[j]);
                }
            }
        }
}

}  // namespace

// From torch's [filters][channels][3][3] to [panel][position][channel][PANEL].
extern "C" void pack_winograd(const float* weights, idx filters, idx channels, idx doubled,
                              float* packed, idx threads) {
    (doubled ? pack<5> : pack<6>)(weights, filters, channels, packed, threads);
}

extern "C" void convolve_winograd(const Convolution* convolution) {
    const Convolution c = *convolution;
    bool doubled = c.height == 2 * c.input_height && c.width == 2 * c.input_width;
    (doubled ? convolve<5> : convolve<6>)(c);
}
