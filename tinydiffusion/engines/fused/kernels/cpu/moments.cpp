// The statistics of a GroupNorm, in one pass. The convolution after it applies them.
#include "simd.h"

// For each run of `run` pixels and each channel: the mean, and the sum of squared deviations.
// Both outputs are [batch][runs][channels].
extern "C" void moments(const float* input, idx batch, idx pixels, idx channels, idx run,
                        float* means, float* deviations, idx threads) {
    const idx runs = ceil_div(pixels, run), width = round_up(channels, LANES);
#pragma omp parallel num_threads(threads)
    {
        Scratch sums(width), squares(width);
#pragma omp for
        for (idx task = 0; task < batch * runs; ++task) {
            const idx first = task % runs * run, count = std::min(run, pixels - first);
            // Measured from the run's first pixel, a large mean cannot swamp a small variance.
            const float* origin = input + (task / runs * pixels + first) * channels;
            std::fill_n(&sums[0], width, 0.f);
            std::fill_n(&squares[0], width, 0.f);
            for (idx p = 1; p < count; ++p)
                for (idx c = 0; c < channels; c += LANES) {
                    vec x = load(origin + p * channels + c, channels - c);
                    x -= load(origin + c, channels - c);
                    store(sums + c, load(sums + c) + x);
                    store(squares + c, load(squares + c) + x * x);
                }
            for (idx c = 0; c < channels; ++c) {
                means[task * channels + c] = origin[c] + sums[c] / count;
                deviations[task * channels + c] = squares[c] - sums[c] * sums[c] / count;
            }
        }
    }
}
