// The most multiply-adds that this CPU can do: independent chains of them, all in registers.
#include "int16.h"

namespace {

constexpr int CHAINS = 12;  // more than any CPU's latency times its pipes

// Returns the operations done. Each lane of one instruction is `per_lane` of them.
template <class Vector, class Step>
double run(idx repeats, idx threads, idx per_lane, Step step) {
#pragma omp parallel num_threads(threads)
    {
        Vector sums[CHAINS] = {}, a = opaque(Vector{}), b = opaque(Vector{});
        UNROLL for (int c = 0; c < CHAINS; ++c) sums[c] = opaque(sums[c]);
        for (idx i = 0; i < repeats; ++i)
            UNROLL for (int c = 0; c < CHAINS; ++c) {
                a = opaque(a);  // or one multiplication would serve every chain
                sums[c] = opaque(step(sums[c], a, b));
            }
    }
    return double(repeats) * threads * CHAINS * LANES * per_lane;
}

}  // namespace

extern "C" double run_fp32(idx repeats, idx threads) {
    return run<vec>(repeats, threads, 2, [](vec sum, vec a, vec b) { return sum + a * b; });
}

extern "C" double run_int16(idx repeats, idx threads) {
    return run<words>(repeats, threads, 4, [](words sum, words a, words b) { return dot(sum, a, b); });
}

// A CPU with AMX does more in its tiles than in its vectors, so it gets neither of these.
#if defined(__AVX512BF16__) && !defined(__AMX_TILE__)
extern "C" double run_bf16(idx repeats, idx threads) {
    return run<vec>(repeats, threads, 4, [](vec sum, vec a, vec b) {
        return (vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
    });
}
#endif

#if defined(__AVX512VNNI__) && !defined(__AMX_TILE__)
extern "C" double run_int8(idx repeats, idx threads) {
    return run<words>(repeats, threads, 8, [](words sum, words a, words b) {
        return (words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
    });
}
#endif
