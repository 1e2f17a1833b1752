// Attention with an online softmax, which never holds more than a block of scores.
//
// Queries lie along the vectors. The softmax then needs no sums across lanes, and neither the
// number of keys nor the head size has to be a multiple of anything.
#include "attention.h"

namespace {

constexpr idx BLOCK_KEYS = 192, BLOCK_QUERIES = 128, BLOCK_PANELS = BLOCK_QUERIES / PANEL;

// Keys as [key][head_size], and values as [block][head_size][BLOCK_KEYS].
void pack_head(const Attention& a, idx image, idx head, idx first, float* keys, float* values) {
    const idx size = a.head_size;
    for (idx k = first; k < std::min(first + BLOCK_KEYS, a.keys); ++k) {
        const idx token = image * a.keys + k;
        const float* value = a.value + token * a.value_pitch + head * size;
        std::copy_n(a.key + token * a.key_pitch + head * size, size, keys + k * size);
        for (idx d = 0; d < size; ++d) values[first * size + d * BLOCK_KEYS + k - first] = value[d];
    }
}

// One panel of queries against one block of keys. `peak` and `total` are the softmax's state.
INLINE void attend(const float* query, const float* keys, const float* values, idx count, idx size,
                   vec* peak, vec* total, float* mixed) {
    alignas(64) float scores[BLOCK_KEYS * PANEL];
    matmul(
        count, keys, size, query, size, [](idx, vec* row) INLINED { clear_row(row); },
        [&](idx k, vec* row) INLINED { store_row(scores + k * PANEL, row); });
    vec highest[VECTORS], decay[VECTORS], sum[VECTORS] = {};
    std::copy_n(peak, VECTORS, highest);
    for (idx k = 0; k < count; ++k)
        UNROLL for (int v = 0; v < VECTORS; ++v)
            highest[v] = at_least(highest[v], load(scores + k * PANEL + v * LANES));
    for (idx k = 0; k < count; ++k)
        UNROLL for (int v = 0; v < VECTORS; ++v) {
            float* at = scores + k * PANEL + v * LANES;
            vec weight = power_of_two(load(at) - highest[v]);
            store(at, weight);
            sum[v] += weight;
        }
    for (int v = 0; v < VECTORS; ++v) {
        decay[v] = power_of_two(peak[v] - highest[v]);
        total[v] = total[v] * decay[v] + sum[v];
        peak[v] = highest[v];
    }
    auto start = [&](idx d, vec* row) INLINED {
        load_row(mixed + d * PANEL, row);
        UNROLL for (int v = 0; v < VECTORS; ++v) row[v] *= decay[v];
    };
    matmul(size, values, BLOCK_KEYS, scores, count, start,
            [&](idx d, vec* row) INLINED { store_row(mixed + d * PANEL, row); });
}

void attend_block(const Attention& a, idx image, idx head, idx first, const float* keys,
                  const float* values, float* queries, float* mixed) {
    const idx size = a.head_size, count = std::min(BLOCK_QUERIES, a.queries - first);
    const idx panels = ceil_div(count, PANEL), token = image * a.queries + first;
    const float scale = LOG2_E / std::sqrt(float(size));
    auto place = [&](idx q) { return q / PANEL * size * PANEL + q % PANEL; };
    for (idx q = 0; q < panels * PANEL; ++q) {
        const float* from = a.query + (token + std::min(q, count - 1)) * a.query_pitch;
        for (idx d = 0; d < size; ++d) queries[place(q) + d * PANEL] = from[head * size + d] * scale;
    }
    vec peak[BLOCK_PANELS * VECTORS], total[BLOCK_PANELS * VECTORS] = {};
    std::fill_n(peak, BLOCK_PANELS * VECTORS, splat(-INFINITY));
    std::fill_n(mixed, panels * size * PANEL, 0.f);
    for (idx k = 0; k < a.keys; k += BLOCK_KEYS)
        for (idx p = 0; p < panels; ++p)
            attend(queries + p * size * PANEL, keys + k * size, values + k * size,
                   std::min(BLOCK_KEYS, a.keys - k), size, peak + p * VECTORS, total + p * VECTORS,
                   mixed + p * size * PANEL);
    for (idx q = 0; q < count; ++q) {
        float* to = a.output + ((token + q) * a.heads + head) * size;
        const float share = 1 / total[q / LANES][q % LANES];
        for (idx d = 0; d < size; ++d) to[d] = mixed[place(q) + d * PANEL] * share;
    }
}

}  // namespace

extern "C" void attention(const Attention* attention) {
    const Attention a = *attention;
    const idx heads = a.batch * a.heads, per_head = round_up(a.keys, BLOCK_KEYS) * a.head_size;
    const idx key_blocks = ceil_div(a.keys, BLOCK_KEYS), blocks = ceil_div(a.queries, BLOCK_QUERIES);
    Scratch keys(heads * per_head), values(heads * per_head);
#pragma omp parallel num_threads(a.threads)
    {
#pragma omp for
        for (idx task = 0; task < heads * key_blocks; ++task) {
            idx h = task % heads;
            pack_head(a, h / a.heads, h % a.heads, task / heads * BLOCK_KEYS, keys + h * per_head,
                      values + h * per_head);
        }
        Scratch queries(BLOCK_QUERIES * a.head_size), mixed(BLOCK_QUERIES * a.head_size);
#pragma omp for schedule(dynamic)
        for (idx task = 0; task < heads * blocks; ++task) {
            idx h = task / blocks;
            attend_block(a, h / a.heads, h % a.heads, task % blocks * BLOCK_QUERIES,
                         keys + h * per_head, values + h * per_head, queries, mixed);
        }
    }
}
