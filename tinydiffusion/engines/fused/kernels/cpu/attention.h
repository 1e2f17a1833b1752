// The arguments of attention, in either precision. native.py mirrors their layout.
#pragma once

#include "matmul.h"

// Each is [batch][tokens][heads * head_size], with its own distance between tokens.
struct Attention {
    const float *query, *key, *value;
    float* output;
    idx query_pitch, key_pitch, value_pitch;
    idx batch, heads, head_size, queries, keys, threads;
};

extern "C" void attention(const Attention* attention);
