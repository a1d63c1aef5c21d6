#include "attention.h"

bool Attention::sees(int64_t b, int64_t h, int64_t i, int64_t j) const {
    if (blockMask && !(int(at(blockMask, b, h, i / tile, j / tile / 8).value) >> j / tile % 8 & 1)) return false;
    int64_t diagonal = j - i - (bottomRight ? keyLengths[b] - queryLengths[b] : 0);
    if (scoreMod == ScoreMod::PrefixCausal && j > i && j >= scoreModParameter) return false;
    return i < queryLengths[b] && j < keyLengths[b] && !(left && diagonal <= -*left) && !(right && diagonal > *right);
}

Number amax(const std::vector<Number> &values) {
    Number most;
    for (Number x : values) most = larger(most, {std::fabs(x.value), x.error});
    return most;
}

namespace {

// The slopes of Press et al.: a geometric series for a power of two, then every other term of the next one's.
double alibiSlope(int64_t head, int64_t heads) {
    int64_t n = 1;
    while (2 * n <= heads) n *= 2;
    return std::exp2(head < n ? -8.0 * (head + 1) / n : -4.0 * (2 * (head - n) + 1) / n);
}

// Row is one query of one head.
struct Row {
    const Attention &a;
    int64_t b, h, i;

    // offset is where position j of this row's head, or of the head that its group shares, lies in t's data.
    int64_t offset(const Tensor *t, int64_t j) const { return ((b * t->dims[1] + h / (a.heads / t->dims[1])) * t->dims[2] + j) * t->dims[3]; }

    Number dot(const Tensor *x, const Tensor *y, int64_t j) const {
        const Number *u = &x->data[offset(x, i)], *v = &y->data[offset(y, j)];
        Sum sum;
        for (int64_t d = 0; d < x->dims[3]; d++) sum.add(operand(a.type, u[d]), operand(a.type, v[d]));
        return accumulated(a.type, sum);
    }

    // score also gives the score modifier's derivative.
    Number score(int64_t j, Number &slope) const {
        if (!a.sees(b, h, i, j)) return -INFINITY;
        Number s = dot(a.q, a.k, j) * a.scale * a.descaleQ * a.descaleK;
        slope = 1;
        if (a.scoreMod == ScoreMod::SoftCap) {
            Number t = tanh(s / a.scoreModParameter);
            s = t * a.scoreModParameter, slope = 1 - t * t;
        }
        if (a.scoreMod == ScoreMod::RelativePosition) s = s + Number(a.scoreModParameter) * std::abs(i - j);
        if (a.bias) s = s + at(a.bias, b, h, i, j);
        if (a.alibi) s = s + computed(alibiSlope(h, a.heads), 4 * ulp32 * alibiSlope(h, a.heads)) * (j - i);
        return s;
    }

    Number dropout(int64_t j) const { return a.keep ? at(a.keep, b, h, i, j) * computed(a.keepScale, 0) : 1; }

    // rounded is x after a trip through the matrix unit's type, at a scale.
    Number rounded(Number x, double scale) const { return operand(a.type, stored(a.type, x * scale)) / scale; }

    // addScaled adds factor times position j of x to the sums from first on.
    void addScaled(Sum *first, Number factor, const Tensor *x, int64_t j) const {
        const Number *values = &x->data[offset(x, j)];
        for (int64_t d = 0; d < x->dims[3]; d++) first[d].add(factor, operand(a.type, values[d]));
    }
};

template <class F> void forEachRow(const Attention &a, F visit) {
    forEach({a.batch, a.heads, a.queries}, [&](const Shape &index) { visit(Row{a, index[0], index[1], index[2]}); });
}

std::vector<Number> totals(Type type, const std::vector<Sum> &sums, double scale) {
    std::vector<Number> list;
    for (const Sum &sum : sums) list.push_back(accumulated(type, sum) * scale);
    return list;
}

} // namespace

AttentionForward attend(const Attention &a) {
    AttentionForward result;
    forEachRow(a, [&](const Row &row) {
        std::vector<Number> scores;
        Number slope, sink = a.sink && row.i < a.queryLengths[row.b] ? at(a.sink, 0, row.h, 0, 0) : -INFINITY, max = sink;
        for (int64_t j = 0; j < a.keys; j++) max = larger(max, scores.emplace_back(row.score(j, slope)));

        // A row with no key has O = 0.
        std::vector<Sum> o(a.v->dims[3]);
        Sum terms;
        if (max.value > -INFINITY) {
            for (Number s : scores) terms.add(exp(s - max.value));
            terms.add(exp(sink - max.value));
        }
        Number sum = terms.total();
        for (int64_t j = 0; j < a.keys; j++) {
            if (scores[j].value == -INFINITY) continue;
            Number p = exp(scores[j] - max.value) / sum * row.dropout(j);
            row.addScaled(o.data(), row.rounded(p, a.scaleS), a.v, j);
        }
        for (Number x : totals(a.type, o, a.descaleV)) result.o.push_back(x);
        result.max.push_back(max);
        if (sum.value > 0) result.amaxS = larger(result.amaxS, exp(Number(0, max.error)) / sum * computed(a.keepScale, 0));
        result.sumExp.push_back(sum * exp(Number(0, max.error)));
        result.stats.push_back(sum.value == 0 ? -INFINITY : max.value + log(sum));
    });
    return result;
}

// With P = exp(S − stats) and D = dO·O: dV = PᵀdO, dS = P∘(dO·Vᵀ − D), dQ = scale·dS·K, dK = scale·dSᵀQ, dSink = −Σ exp(sink − stats)·D.
AttentionBackward attendBackward(const Attention &a, Tensor *o, Tensor *dO, Tensor *stats) {
    AttentionBackward result;
    std::vector<Sum> dQ(a.q->data.size()), dK(a.k->data.size()), dV(a.v->data.size()), dBias(a.bias ? a.bias->data.size() : 0), dSink(a.heads);
    // The heads of a group, and the terms of dBias, may each be rounded before they are summed.
    auto partial = [&](Number x, bool summed) { return summed && formatOf(a.type).bits == 16 ? stored(a.type, x) : x; };
    auto either = [](Tensor *given, Tensor *usual) { return given ? given : usual; };
    forEachRow(a, [&](const Row &row) {
        if (row.i >= a.queryLengths[row.b]) return;
        Number d = row.dot(either(a.dOForDelta, dO), o, row.i) * a.descaleDO * a.descaleO, logSum = at(stats, row.b, row.h, row.i, 0);
        if (a.sink) dSink[row.h].add(-exp(at(a.sink, 0, row.h, 0, 0) - logSum), d);
        for (int64_t j = 0; j < a.keys; j++) {
            Number slope, s = row.score(j, slope);
            if (s.value == -INFINITY) continue;
            Number p = exp(s - logSum);
            row.addScaled(&dV[row.offset(a.v, j)], partial(row.rounded(p * row.dropout(j), a.scaleS), a.v->dims[1] < a.heads), either(a.dOForDV, dO), row.i);
            Number dS = p * (row.dot(dO, a.v, j) * a.descaleDO * a.descaleV * row.dropout(j) - d);
            if (a.bias) dBias[place(a.bias->dims, Shape{row.b, row.h, row.i, j})].add(partial(dS, true));
            dS = dS * slope * a.scale;
            result.amaxDS = larger(result.amaxDS, {std::fabs(dS.value), dS.error});
            dS = row.rounded(dS, a.scaleDS);
            row.addScaled(&dQ[row.offset(a.q, row.i)], dS, either(a.kForDQ, a.k), j);
            row.addScaled(&dK[row.offset(a.k, j)], partial(dS, a.k->dims[1] < a.heads), either(a.qForDK, a.q), row.i);
        }
    });
    result.dQ = totals(a.type, dQ, a.descaleK), result.dK = totals(a.type, dK, a.descaleQ), result.dV = totals(a.type, dV, a.descaleDO);
    result.dBias = totals(Type::F32, dBias, 1), result.dSink = totals(Type::F32, dSink, 1);
    return result;
}
