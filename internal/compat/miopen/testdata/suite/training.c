#include "harness.h"

TEST(dropout_masks) {
    miopenDropoutDescriptor_t d, restored;
    Tensor *x = positive(F32(4, 1000)), *y = BLANK(x), *dy = like(x), *dx = BLANK(x), *mask = tensor(miopenInt8, PACKED, DIMS(4000));
    size_t state_bytes, bytes;
    OK(miopenCreateDropoutDescriptor(&d));
    OK(miopenDropoutGetStatesSize(handle, &state_bytes));
    OK(miopenDropoutGetReserveSpaceSize(x->d, &bytes));
    CHECK(bytes == 4000);
    void *states = space(state_bytes), *got_states;
    BAD(miopenSetDropoutDescriptor(d, handle, 1.5, states, state_bytes, 7, false, false, MIOPEN_RNG_PSEUDO_XORWOW));
    BAD(miopenSetDropoutDescriptor(d, handle, 0.25, states, state_bytes - 1, 7, false, false, MIOPEN_RNG_PSEUDO_XORWOW));
    OK(miopenSetDropoutDescriptor(d, handle, 0.25, states, state_bytes, ~6ull, false, true, MIOPEN_RNG_PSEUDO_XORWOW));
    float rate;
    unsigned long long seed;
    bool use_mask, evolve;
    miopenRNGType_t generator;
    OK(miopenGetDropoutDescriptor(d, handle, &rate, &got_states, &seed, &use_mask, &evolve, &generator));
    CHECK(rate == 0.25 && got_states == states && seed == ~6ull && !use_mask && evolve && generator == MIOPEN_RNG_PSEUDO_XORWOW);

    BAD(miopenDropoutForward(handle, d, x->d, DP(x), DP(y), mask->p, bytes - 1));
    OK(miopenDropoutForward(handle, d, x->d, DP(x), DP(y), mask->p, bytes));
    double *kept = download(mask), *want_y = doubles(4000), *want_dx = doubles(4000), total = 0;
    FOR(i, 4000) total += kept[i] != 0, want_y[i] = kept[i] ? x->v[i] / 0.75 : 0, want_dx[i] = kept[i] ? dy->v[i] / 0.75 : 0;
    CHECK(fabs(total - 3000) < 5 * sqrt(4000 * 0.25 * 0.75));
    EXPECT(y, want_y);
    FOR(has_reserve, 2) {
        OK(miopenDropoutBackward(handle, d, x->d, DP(dy), dx->d, filled(dx, NAN)->p, has_reserve ? mask->p : NULL, bytes));
        EXPECT(dx, want_dx);
    }

    /* Restored states that do not evolve repeat the last draw; evolving ones move on; use_mask reads the reserve. */
    OK(miopenCreateDropoutDescriptor(&restored));
    OK(miopenRestoreDropoutDescriptor(restored, handle, 0.25, states, state_bytes, 0, false, false, MIOPEN_RNG_PSEUDO_XORWOW));
    OK(miopenDropoutForward(handle, restored, x->d, DP(x), dx->d, dx->p, NULL, 0));
    EXPECT(dx, want_y);
    OK(miopenDropoutForward(handle, d, x->d, DP(x), DP(y), NULL, 0));
    CHECK(memcmp(download(y), download(dx), 4000 * sizeof(double)));
    OK(miopenRestoreDropoutDescriptor(restored, handle, 0.25, states, state_bytes, 0, true, false, MIOPEN_RNG_PSEUDO_XORWOW));
    OK(miopenDropoutForward(handle, restored, x->d, DP(x), DP(y), mask->p, bytes));
    EXPECT(y, want_y);
    OK(miopenDestroyDropoutDescriptor(d));
}

enum { frames = 4, samples = 2, classes = 3, blank = 2 };
static const int labels[] = {0, 0, 1}, label_lengths[] = {2, 1}, input_lengths[] = {4, 3};

/* Sums over every path. The scores are logits or probabilities. */
static double ctc(const Tensor *scores, bool logits, int b) {
    double total = 0;
    FOR(path, pow(classes, input_lengths[b])) {
        int spelled[frames], length = 0, previous = blank, rest = path;
        double p = 1;
        FOR(t, input_lengths[b]) {
            const double *row = scores->v + (t * samples + b) * classes;
            int c = rest % classes;
            p *= logits ? exp(row[c]) / (exp(row[0]) + exp(row[1]) + exp(row[2])) : row[c];
            if (c != blank && c != previous) spelled[length++] = c;
            previous = c, rest /= classes;
        }
        if (length == label_lengths[b] && !memcmp(spelled, labels + 2 * b, length * sizeof(int))) total += p;
    }
    return -log(total);
}

TEST(ctc_both_conventions) {
    FOR(logits, 2) {
        miopenCTCLossDescriptor_t d;
        miopenDataType_t type;
        int got_blank;
        bool got_logits;
        size_t bytes;
        OK(miopenCreateCTCLossDescriptor(&d));
        OK(miopenSetCTCLossDescriptor(d, miopenFloat, blank, logits));
        OK(miopenGetCTCLossDescriptor(d, &type, &got_blank, &got_logits));
        CHECK(type == miopenFloat && got_blank == blank && got_logits == logits);
        Tensor *x = F32(frames, samples, classes), *gradient = BLANK(x), *losses = F32(samples);
        if (!logits) {
            FOR(i, x->count) x->v[i] -= 1;
            holding(x, x->v);
            FOR(i, x->count) x->v[i] = exp(x->v[i]);
        }
        miopenCTCLossAlgo_t algorithm = MIOPEN_CTC_LOSS_ALGO_DETERMINISTIC;
        OK(miopenGetCTCLossWorkspaceSize(handle, x->d, gradient->d, labels, label_lengths, input_lengths, algorithm, d, &bytes));
        void *work = space(bytes);
        BAD(miopenCTCLoss(handle, DP(x), labels, label_lengths, input_lengths, losses->p, DP(gradient), algorithm, d, work, bytes - 1));
        BAD(miopenCTCLoss(handle, DP(x), (int[]){0, 3, 1}, label_lengths, input_lengths, losses->p, DP(gradient), algorithm, d, work, bytes));
        BAD(miopenCTCLoss(handle, DP(x), labels, label_lengths, (int[]){5, 3}, losses->p, DP(gradient), algorithm, d, work, bytes));
        UNTOUCHED(losses);
        OK(miopenCTCLoss(handle, DP(x), labels, label_lengths, input_lengths, losses->p, DP(gradient), algorithm, d, work, bytes));
        EXPECT(losses, VALUES(ctc(x, logits, 0), ctc(x, logits, 1)));
        EXPECT(gradient, GRADIENT(x, ctc(x, logits, 0) + ctc(x, logits, 1)));
        OK(miopenDestroyCTCLossDescriptor(d));
    }
}

TEST(adam_variants) {
    const float rate = 0.1, beta1 = 0.9, beta2 = 0.99, decay = 0.2, epsilon = 0.01;
    FOR(full, 2) {
        Tensor *p = F32(3, 7), *g = like(p), *m = like(p), *v = positive(like(p)), *most = positive(like(p));
        Tensor *step = filled(tensor(miopenInt32, PACKED, DIMS(1)), 2), *scale = filled(like(step), 4), *found = filled(tensor(miopenInt8, PACKED, DIMS(1)), 0);
        double want_p[21], want_m[21], want_v[21], want_most[21];
        FOR(i, 21) {
            double gradient = full ? -g->v[i] / 4 : g->v[i] + decay * p->v[i];
            want_m[i] = beta1 * m->v[i] + (1 - beta1) * gradient;
            want_v[i] = beta2 * v->v[i] + (1 - beta2) * gradient * gradient;
            want_most[i] = full ? fmax(most->v[i], want_v[i]) : want_v[i];
            want_p[i] = p->v[i] * (1 - full * rate * decay) - rate / (1 - pow(beta1, 3)) * want_m[i] / (sqrt(want_most[i] / (1 - pow(beta2, 3))) + epsilon);
        }
        if (!full) {
            BAD(miopenFusedAdam(handle, DP(p), DP(g), DP(m), DP(v), NULL, NULL, NULL, NULL, 0, rate, beta1, beta2, decay, epsilon, 0, 0, 0, NULL, NULL, NULL, NULL));
            OK(miopenFusedAdam(handle, DP(p), DP(g), DP(m), DP(v), NULL, NULL, NULL, NULL, 3, rate, beta1, beta2, decay, epsilon, 0, 0, 0, NULL, NULL, NULL, NULL));
        } else {
            Tensor *next = BLANK(p), *half = tensor(miopenHalf, PACKED, DIMS(3, 7));
            FOR(skipped, 2) {
                OK(miopenFusedAdamWithOutput(handle, DP(p), DP(next), DP(half), DP(g), DP(m), DP(m), DP(v), DP(v), DP(most), DP(most), DP(step), DP(step), 0,
                                             rate, beta1, beta2, decay, epsilon, true, true, true, DP(scale), found->d, filled(found, skipped)->p));
                EXPECT(next, skipped ? p->v : want_p);
                EXPECT(half, skipped ? p->v : want_p);
                EXPECT(step, VALUES(3));
                EXPECT(most, want_most);
            }
        }
        EXPECT(p, full ? p->v : want_p);
        EXPECT(m, want_m);
        EXPECT(v, want_v);
    }
}
