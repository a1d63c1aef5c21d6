/* RNN inference and CTC, in single precision. */
#include "library.h"

struct miopenRNNDescriptor { long hidden, layers, directions, gates; miopenRNNMode_t cell; bool skips, biased; };
struct miopenCTCLossDescriptor { int blank; bool softmax; };
LIFE(RNN) LIFE(CTCLoss)

miopenStatus_t miopenSetRNNDescriptor(miopenRNNDescriptor_t d, int hidden, int layers, miopenRNNInputMode_t input, miopenRNNDirectionMode_t direction,
                                      miopenRNNMode_t cell, miopenRNNBiasMode_t bias, miopenRNNAlgo_t algorithm, miopenDataType_t type) {
    ENTER();
    REQUIRE(hidden > 0 && layers > 0 && input <= 1 && direction <= 1 && cell <= miopenGRU && bias <= 1 && algorithm == miopenRNNdefault && type == miopenFloat, BAD);
    *d = (struct miopenRNNDescriptor){hidden, layers, direction == miopenRNNbidirection ? 2 : 1, cell == miopenLSTM ? 4 : cell == miopenGRU ? 3 : 1, cell,
                                      input == miopenRNNskip, bias == miopenRNNwithBias};
    return 0;
}

/* The number of elements in the matrices of the layers below one. */
static long matrices_below(miopenRNNDescriptor_t d, long inputs, long layer) {
    return layer ? d->gates * d->hidden * d->directions * ((d->skips ? 0 : inputs) + d->hidden + (layer - 1) * (d->directions + 1) * d->hidden) : 0;
}

static long parameters(miopenRNNDescriptor_t d, long inputs) {
    return matrices_below(d, inputs, d->layers) + d->biased * 2 * d->layers * d->directions * d->gates * d->hidden;
}

miopenStatus_t miopenGetRNNParamsSize(miopenHandle_t handle, miopenRNNDescriptor_t d, D x, size_t *bytes, miopenDataType_t type) {
    ENTER();
    REQUIRE(x->rank == 2 && x->type == SINGLE && type == miopenFloat && (!d->skips || x->dims[1] == d->hidden), BAD);
    *bytes = 4 * parameters(d, x->dims[1]);
    return 0;
}

static long rows_before(const D *steps, long t) { long rows = 0; FOR(i, t) rows += steps[i]->dims[0]; return rows; }

miopenStatus_t miopenGetRNNWorkspaceSize(miopenHandle_t handle, miopenRNNDescriptor_t d, int steps, const D *x, size_t *bytes) {
    ENTER();
    *bytes = 4 * d->layers * rows_before(x, steps) * d->directions * d->hidden;
    return 0;
}

static double dot(const float *a, const float *b, long n) { double sum = 0; FOR(i, n) sum += (double)a[i] * b[i]; return sum; }
static double logistic(double x) { return 1 / (1 + exp(-x)); }

/* The gates are i, f, o, g or z, r, n. The final states are cleared before the initial ones are read, and with no initial state the first step has no recurrent bias. */
miopenStatus_t miopenRNNForwardInference(miopenHandle_t handle, miopenRNNDescriptor_t d, int steps, const D *xd, const void *x, D hxd, const void *hx, D cxd, const void *cx,
                                         D wd, const void *w, const D *yd, void *y, D hyd, void *hy, D cyd, void *cy, void *workspace, size_t bytes) {
    WORK(handle);
    long H = d->hidden, G = d->gates * H, width = d->directions * H, batch = xd[0]->dims[0], inputs = xd[0]->dims[1], rows = rows_before(xd, steps);
    FOR(t, steps) REQUIRE(xd[t]->rank == 2 && xd[t]->dims[1] == inputs && yd[t]->dims[0] == xd[t]->dims[0] && yd[t]->dims[1] == width && (!t || xd[t]->dims[0] <= xd[t - 1]->dims[0]), BAD);
    REQUIRE(hyd->rank == 3 && hyd->dims[0] == d->layers * d->directions && hyd->dims[1] == batch && hyd->dims[2] == H && SAME(hxd, hyd) && SAME(cxd, hyd) && SAME(cyd, hyd), BAD);
    REQUIRE((!hx || HOLDS(hxd, hx)) && (!cx || HOLDS(cxd, cx)) && (!hy || HOLDS(hyd, hy)) && (!cy || HOLDS(cyd, cy)) && count(wd) == parameters(d, inputs) && HOLDS(wd, w), BAD);
    REQUIRE(standin_owns(x, 4 * rows * inputs) && standin_owns(y, 4 * rows * width) && bytes >= 4 * d->layers * rows * width && standin_owns(workspace, bytes), BAD);
    REQUIRE(rows < 1 << 16, miopenStatusInternalError);
    if (hy) memset(hy, 0, 4 * count(hyd));
    if (cy) memset(cy, 0, 4 * count(cyd));
    FOR(layer, d->layers) FOR(direction, d->directions) FOR(sample, batch) {
        long n = layer ? width : inputs, columns = layer || !d->skips ? n : 0, state = ((layer * d->directions + direction) * batch + sample) * H, length = 0;
        const float *matrices = (const float *)w + matrices_below(d, inputs, layer), *W = matrices + direction * G * columns, *R = matrices + (d->directions * columns + direction * H) * G;
        const float *bias = (const float *)w + matrices_below(d, inputs, d->layers) + (2 * layer * d->directions + direction) * G;
        float *outputs = (float *)workspace + layer * rows * width, h[H], c[H], a[G], b[G];
        while (length < steps && sample < xd[length]->dims[0]) length++;
        FOR(j, H) h[j] = hx ? ((const float *)hx)[state + j] : 0, c[j] = cx ? ((const float *)cx)[state + j] : 0;
        FOR(turn, length) {
            long row = rows_before(xd, direction ? length - 1 - turn : turn) + sample;
            const float *in = (layer ? outputs - rows * width : (const float *)x) + row * n;
            FOR(j, G) {
                a[j] = (columns ? dot(W + j * n, in, n) : in[j % H]) + (d->biased ? bias[j] : 0);
                b[j] = dot(R + j * H, h, H) + (d->biased && (hx || turn) ? bias[d->directions * G + j] : 0);
            }
#define GATE(k) (a[k * H + j] + b[k * H + j])
            FOR(j, H) switch (d->cell) {
                case miopenRNNRELU: h[j] = GATE(0) * (GATE(0) > 0); break;
                case miopenRNNTANH: h[j] = tanh(GATE(0)); break;
                case miopenLSTM: c[j] = logistic(GATE(1)) * c[j] + logistic(GATE(0)) * tanh(GATE(3)), h[j] = logistic(GATE(2)) * tanh(c[j]); break;
                default: h[j] = (1 - logistic(GATE(0))) * tanh(a[2 * H + j] + logistic(GATE(1)) * b[2 * H + j]) + logistic(GATE(0)) * h[j];
            }
            memcpy(outputs + row * width + direction * H, h, sizeof h);
        }
        if (hy) memcpy((float *)hy + state, h, sizeof h);
        if (cy) memcpy((float *)cy + state, c, sizeof c);
    }
    memcpy(y, (float *)workspace + (d->layers - 1) * rows * width, 4 * rows * width);
    return 0;
}

miopenStatus_t miopenSetCTCLossDescriptor(miopenCTCLossDescriptor_t d, miopenDataType_t type, int blank, bool softmax) {
    ENTER();
    REQUIRE(type == miopenFloat, BAD);
    *d = (struct miopenCTCLossDescriptor){blank, softmax};
    return 0;
}

/* The labels and lengths are in the host's memory. */
miopenStatus_t miopenGetCTCLossWorkspaceSize(miopenHandle_t handle, D xd, D gd, const int *labels, const int *lengths, const int *frames, miopenCTCLossAlgo_t algorithm,
                                             miopenCTCLossDescriptor_t d, size_t *bytes) {
    ENTER();
    REQUIRE(xd->rank == 3 && xd->type == SINGLE && SAME(xd, gd) && laid_out(xd, false) && algorithm == MIOPEN_CTC_LOSS_ALGO_DETERMINISTIC, BAD);
    REQUIRE(!standin_allocated(labels, 1) && !standin_allocated(lengths, 1) && !standin_allocated(frames, 1), BAD);
    long longest = 0;
    FOR(b, xd->dims[1]) {
        long needed = lengths[b];
        FOR(k, lengths[b]) {
            REQUIRE(labels[k] < xd->dims[2], BAD);
            needed += k && labels[k] == labels[k - 1];
        }
        REQUIRE(needed <= frames[b] && frames[b] <= xd->dims[0], BAD);
        labels += lengths[b], longest = lengths[b] > longest ? lengths[b] : longest;
    }
    *bytes = 4 * (count(xd) + (xd->dims[0] + 2) * (2 * longest + 1));
    return 0;
}

static const float cutoff = -1e20;

static float log_add(float a, float b) { return fmaxf(fmaxf(a, b) + logf(expf(fminf(a, b) - fmaxf(a, b)) + 1), cutoff); }

/* Logarithms stop at the cutoff, an empty target's loss is rubbish, and the gradient past a sample's length is not written. */
miopenStatus_t miopenCTCLoss(miopenHandle_t handle, D xd, const void *x, const int *labels, const int *lengths, const int *frames, void *losses, D gd, void *gradients,
                             miopenCTCLossAlgo_t algorithm, miopenCTCLossDescriptor_t d, void *workspace, size_t bytes) {
    WORK(handle);
    size_t needed;
    REQUIRE(!miopenGetCTCLossWorkspaceSize(handle, xd, gd, labels, lengths, frames, algorithm, d, &needed) && !standin_capturing(), UNKNOWN);
    REQUIRE(HOLDS(xd, x) && HOLDS(gd, gradients) && standin_owns(losses, 4 * xd->dims[1]) && bytes >= needed && standin_owns(workspace, bytes), BAD);
    long classes = xd->dims[2], step = xd->strides[0];
    float *scores = memcpy(workspace, x, 4 * count(xd)), *alpha = scores + count(xd);
    if (d->softmax) FOR(row, count(xd) / classes) {
        double sum = 0;
        FOR(c, classes) sum += exp(scores[row * classes + c]);
        FOR(c, classes) scores[row * classes + c] -= log(sum);
    }
    FOR(b, xd->dims[1]) {
        long T = frames[b], S = 2 * lengths[b] + 1;
        float *p = scores + b * classes, *later = alpha + T * S, *beta = later + S;
#define CLASS(k) ((k) & 1 ? labels[(k) / 2] : d->blank)
        FOR(t, T) FOR(k, S) {
            float sum = !t && k < 2 ? 0 : cutoff;
            FOR(back, 3) if (t && k >= back && (back < 2 || CLASS(k) != CLASS(k - 2))) sum = log_add(sum, alpha[(t - 1) * S + k - back]);
            alpha[t * S + k] = fmaxf(sum + p[t * step + CLASS(k)], cutoff);
        }
        float likelihood = S == 1 ? 1 : log_add(alpha[T * S - 1], alpha[T * S - 2]);
        ((float *)losses)[b] = -likelihood;
        for (long t = T - 1; t >= 0; t--, memcpy(later, beta, 4 * S)) {
            float *g = (float *)gradients + t * step + b * classes;
            FOR(c, classes) g[c] = cutoff;
            FOR(k, S) {
                float sum = t == T - 1 && k >= S - 2 ? 0 : cutoff;
                FOR(on, 3) if (t < T - 1 && k + on < S && (on < 2 || CLASS(k) != CLASS(k + 2))) sum = log_add(sum, later[k + on]);
                beta[k] = fmaxf(sum + p[t * step + CLASS(k)], cutoff);
                g[CLASS(k)] = log_add(g[CLASS(k)], alpha[t * S + k] + beta[k]);
            }
            FOR(c, classes) g[c] = (d->softmax ? expf(p[t * step + c]) : 0) - expf(g[c] - (2 - d->softmax) * p[t * step + c] - likelihood);
        }
        labels += lengths[b];
    }
    return 0;
}
