// Scaled dot-product attention, as cudnn-frontend's documentation defines it.
#pragma once

#include <optional>

#include "trial.h"

enum class ScoreMod { None, SoftCap, RelativePosition, PrefixCausal };

// The tensors are [batch, head, position, feature]. Those of options that are off are null.
struct Attention {
    Type type;
    int64_t batch, heads, queries, keys;
    Shape queryLengths, keyLengths;
    Tensor *q, *k, *v; // k and v are never paged here

    // In order: S = scale·QKᵀ, the score modifier, the bias, ALiBi, the masks.
    double scale = 1;
    ScoreMod scoreMod = ScoreMod::None;
    double scoreModParameter = 0;
    Tensor *bias = nullptr;
    bool alibi = false;
    // Query i sees key j if -left < j - i - shift ≤ right; the shift aligns the last query with the last key if bottomRight.
    std::optional<int64_t> left, right;
    bool bottomRight = false;
    Tensor *blockMask = nullptr; // a bit for each tile of scores, the lowest first
    static constexpr int64_t tile = 128;

    // A sink is one more score for each head, with no value.
    Tensor *sink = nullptr;
    Tensor *keep = nullptr; // dropout's mask
    double keepScale = 1;

    // FP8 tensors stand for their elements times a descale. P and dS are rounded to FP8 after a scale.
    double descaleQ = 1, descaleK = 1, descaleV = 1, descaleO = 1, descaleDO = 1, scaleS = 1, scaleDS = 1;

    // MXFP8's backward pass has other copies of Q, K and dO for dK, dQ and dV, and an unquantised dO for dO·O.
    Tensor *qForDK = nullptr, *kForDQ = nullptr, *dOForDV = nullptr, *dOForDelta = nullptr;

    bool sees(int64_t b, int64_t h, int64_t i, int64_t j) const;
};

// Results are in row-major order, and in real terms: before any FP8 scale. A row past its sequence's length sees no key and no sink.
struct AttentionForward {
    std::vector<Number> o, max, sumExp, stats;
    Number amaxS; // NVIDIA's kernels take it from the row sums, so a sink counts, and so does a dropped weight
};

struct AttentionBackward {
    std::vector<Number> dQ, dK, dV, dBias, dSink;
    Number amaxDS;
};

AttentionForward attend(const Attention &a);
AttentionBackward attendBackward(const Attention &a, Tensor *o, Tensor *dO, Tensor *stats);

Number amax(const std::vector<Number> &values);
