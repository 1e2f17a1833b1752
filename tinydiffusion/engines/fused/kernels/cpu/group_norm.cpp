// A GroupNorm as a scale and a shift for each channel. The convolution after it applies them.
#include <vector>

#include "simd.h"

// native.py mirrors this layout.
struct GroupNorm {
    const float *input, *gain, *offset;
    float *scale, *shift;  // [batch][channels]
    idx batch, pixels, channels, groups, threads;
    double eps;
};

namespace {

constexpr idx RUN = 256;  // pixels whose moments are summed in fp32 before they are merged

struct Moments {
    double count = 0, mean = 0, deviations = 0;  // the last is their sum of squares

    // Chan, Golub and LeVeque (1979).
    void merge(const Moments& other) {
        const double total = count + other.count, step = other.mean - mean;
        const double share = other.count / total;
        deviations += other.deviations + step * step * count * share;
        mean += step * share;
        count = total;
    }
};

// Measured from the run's first pixel, a large mean cannot swamp a small variance.
void measure_run(const GroupNorm& n, const float* origin, idx count, float* sums, float* squares,
                 Moments* groups) {
    const idx channels = n.channels, size = channels / n.groups;
    std::fill_n(sums, round_up(channels, LANES), 0.f);
    std::fill_n(squares, round_up(channels, LANES), 0.f);
    for (idx first = 0; first < count; first += 4)
        for (idx c = 0; c < channels; c += LANES) {
            const vec centre = load(origin + c, channels - c);
            vec sum = load(sums + c), square = load(squares + c);
            UNROLL for (idx p = first; p < first + 4; ++p) {
                if (p >= count) break;
                __builtin_prefetch(origin + (p + 8) * channels + c, 0, 2);
                const vec x = load(origin + p * channels + c, channels - c) - centre;
                sum += x, square += x * x;
            }
            store(sums + c, sum), store(squares + c, square);
        }
    const double per_pixel = 1.0 / count;
    for (idx group = 0; group < n.groups; ++group) {
        const double centre = origin[group * size];
        double sum = 0, square = 0;
        for (idx c = group * size; c < (group + 1) * size; ++c) {
            const double step = origin[c] - centre;
            sum += sums[c] + count * step;
            square += squares[c] + (2 * sums[c] + count * step) * step;
        }
        const double mean = sum * per_pixel / size;
        groups[group] = {double(count * size), centre + mean, square - sum * mean};
    }
}

}  // namespace

extern "C" void group_norm(const GroupNorm* norm) {
    const GroupNorm n = *norm;
    const idx runs = ceil_div(n.pixels, RUN), size = n.channels / n.groups;
    std::vector<Moments> moments(n.batch * runs * n.groups);
#pragma omp parallel num_threads(n.threads) if (n.batch * n.pixels * n.channels > 1 << 15)
    {
        Scratch sums(n.channels + LANES), squares(n.channels + LANES);
#pragma omp for nowait
        for (idx task = 0; task < n.batch * runs; ++task) {
            const idx first = task % runs * RUN;
            measure_run(n, n.input + (task / runs * n.pixels + first) * n.channels,
                        std::min(RUN, n.pixels - first), sums, squares, &moments[task * n.groups]);
        }
    }
    for (idx image = 0; image < n.batch; ++image) {
        Moments* whole = &moments[image * runs * n.groups];
        for (idx run = 1; run < runs; ++run)
            for (idx group = 0; group < n.groups; ++group)
                whole[group].merge(whole[run * n.groups + group]);
        for (idx group = 0; group < n.groups; ++group) {
            const double variance = whole[group].deviations / whole[group].count;
            const double inverse = 1 / std::sqrt(std::max(variance, 0.0) + n.eps);
            for (idx c = group * size; c < (group + 1) * size; ++c) {
                const double scale = inverse * n.gain[c];
                n.scale[image * n.channels + c] = scale;
                n.shift[image * n.channels + c] = n.offset[c] - whole[group].mean * scale;
            }
        }
    }
}
