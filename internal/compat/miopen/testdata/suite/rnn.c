#include "harness.h"

enum { steps = 3, batch = 3, hidden = 3, layers = 2 };

typedef struct {
    miopenRNNMode_t cell;
    int directions, inputs;
    bool skip, biased;
    int lengths[batch];
    miopenRNNBaseLayout_t layout;
    miopenRNNDescriptor_t d;
    Tensor *x, *y, *w, *hx, *cx, *hy, *cy; /* the last three are the outputs' shapes, and hold their gradients */
} Net;

static int gates(const Net *n) { return n->cell == miopenLSTM ? 4 : n->cell == miopenGRU ? 3 : 1; }

static int columns(const Net *n, int layer, bool recurrent) { return recurrent ? hidden : layer ? n->directions * hidden : n->skip ? 0 : n->inputs; }

/* Walks MIOpen's packing up to one parameter, or with layer = -1 to the end. */
static int offset_of(const Net *n, bool bias, int layer, int direction, bool recurrent, int gate) {
    int offset = 0;
    FOR(b, 1 + n->biased) FOR(l, layers) FOR(r, 2) FOR(d, n->directions) FOR(g, gates(n)) {
        if (b == bias && l == layer && r == recurrent && d == direction && g == gate) return offset;
        offset += hidden * (b ? 1 : columns(n, l, r));
    }
    return offset;
}

static int row_of(const Net *n, int step, int sample) {
    if (n->layout == miopenRNNDataBatchMajorPadded) return sample * steps + step;
    if (n->layout == miopenRNNDataSeqMajorPadded) return step * batch + sample;
    FOR(t, step) FOR(b, batch) sample += n->lengths[b] > t;
    return sample;
}

static double sum_of(const Net *n, int layer, int direction, bool recurrent, int gate, int unit, const double *in) {
    int width = columns(n, layer, recurrent);
    double sum = width ? 0 : in[unit];
    FOR(i, width) sum += n->w->v[offset_of(n, false, layer, direction, recurrent, gate) + unit * width + i] * in[i];
    return sum + (n->biased ? n->w->v[offset_of(n, true, layer, direction, recurrent, gate) + unit] : 0);
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static void advance(const Net *n, int layer, int direction, const double *in, double *h, double *c) {
    double next[hidden];
    FOR(u, hidden) {
        double a[4], b[4], s[4];
        FOR(g, gates(n)) a[g] = sum_of(n, layer, direction, false, g, u, in), b[g] = sum_of(n, layer, direction, true, g, u, h), s[g] = a[g] + b[g];
        if (n->cell == miopenLSTM) {
            c[u] = sigmoid(s[1]) * c[u] + sigmoid(s[0]) * tanh(s[3]);
            next[u] = sigmoid(s[2]) * tanh(c[u]);
        } else if (n->cell == miopenGRU) {
            next[u] = (1 - sigmoid(s[0])) * tanh(a[2] + sigmoid(s[1]) * b[2]) + sigmoid(s[0]) * h[u];
        } else {
            next[u] = n->cell == miopenRNNTANH ? tanh(s[0]) : fmax(s[0], 0);
        }
    }
    memcpy(h, next, sizeof next);
}

typedef struct { double y[steps * batch * 2 * hidden], h[layers * 2 * batch * hidden], c[layers * 2 * batch * hidden]; } Outputs;

static Outputs forward(const Net *n) {
    Outputs o = {{0}}, below;
    int width = n->directions * hidden;
    memcpy(o.h, n->hx->v, n->hx->count * sizeof(double));
    memcpy(o.c, n->cx->v, n->cx->count * sizeof(double));
    FOR(l, layers) {
        below = o;
        FOR(d, n->directions) FOR(b, batch) FOR(i, n->lengths[b]) {
            int row = row_of(n, d ? n->lengths[b] - 1 - i : i, b), state = ((l * n->directions + d) * batch + b) * hidden;
            advance(n, l, d, l ? below.y + row * width : n->x->v + row * n->inputs, o.h + state, o.c + state);
            memcpy(o.y + row * width + d * hidden, o.h + state, hidden * sizeof(double));
        }
    }
    return o;
}

static double loss(const Net *n) {
    Outputs o = forward(n);
    return dot(o.y, n->y) + dot(o.h, n->hy) + (n->cell == miopenLSTM ? dot(o.c, n->cy) : 0);
}

static void prepare(Net *n) {
    int rows = n->layout == miopenRNNDataSeqMajorNotPadded ? row_of(n, steps, 0) : steps * batch;
    n->x = F32(rows, n->inputs), n->y = F32(rows, n->directions * hidden), n->w = F32(offset_of(n, false, -1, 0, 0, 0));
    n->hx = F32(layers * n->directions, batch, hidden), n->cx = like(n->hx), n->hy = like(n->hx), n->cy = like(n->hx);
    FOR(i, n->w->count) n->w->v[i] = n->w->v[i] * 0.7 + 0.001; /* off ReLU's kink */
    holding(n->w, n->w->v);
    OK(miopenCreateRNNDescriptor(&n->d));
    OK(miopenSetRNNDescriptor(n->d, hidden, layers, n->skip, n->directions - 1, n->cell, n->biased, miopenRNNdefault, miopenFloat));
}

typedef struct { Tensor *y, *hy, *cy, *dx, *dhx, *dcx, *dw; } Results;

static Results blank_results(const Net *n) { return (Results){BLANK(n->y), BLANK(n->hx), BLANK(n->hx), BLANK(n->x), BLANK(n->hx), BLANK(n->hx), BLANK(n->w)}; }

static void check_forward(const Net *n, const Results *r, double padding) {
    Outputs want = forward(n);
    if (n->layout != miopenRNNDataSeqMajorNotPadded)
        FOR(b, batch) FOR(t, steps) FOR(i, n->y->dims[1]) if (t >= n->lengths[b]) want.y[row_of(n, t, b) * n->y->dims[1] + i] = padding;
    EXPECT(r->y, want.y);
    EXPECT(r->hy, want.h);
    EXPECT(r->cy, n->cell == miopenLSTM ? want.c : r->cy->v);
}

static void check_backward(const Net *n, const Results *r) {
    EXPECT(r->dx, GRADIENT(n->x, loss(n)));
    EXPECT(r->dhx, GRADIENT(n->hx, loss(n)));
    EXPECT(r->dcx, n->cell == miopenLSTM ? GRADIENT(n->cx, loss(n)) : r->dcx->v);
    EXPECT(r->dw, GRADIENT(n->w, loss(n)));
}

static void check_by_steps(Net n) {
    miopenTensorDescriptor_t xs[steps], ys[steps];
    miopenRNNPaddingMode_t padding;
    size_t work_bytes, reserve_bytes, bytes;
    prepare(&n);
    FOR(t, steps) {
        int alive = 0;
        FOR(b, batch) alive += n.lengths[b] > t;
        xs[t] = F32(alive, n.inputs)->d, ys[t] = F32(alive, n.directions * hidden)->d;
    }
    OK(miopenSetRNNPaddingMode(n.d, n.layout == miopenRNNDataSeqMajorPadded));
    OK(miopenGetRNNPaddingMode(n.d, &padding));
    CHECK(padding == (n.layout == miopenRNNDataSeqMajorPadded));
    OK(miopenGetRNNInputTensorSize(handle, n.d, steps, xs, &bytes));
    CHECK(bytes == n.x->bytes);
    OK(miopenGetRNNHiddenTensorSize(handle, n.d, steps, xs, &bytes));
    CHECK(bytes == n.hx->bytes);
    OK(miopenGetRNNWorkspaceSize(handle, n.d, steps, xs, &work_bytes));
    OK(miopenGetRNNTrainingReserveSize(handle, n.d, steps, xs, &reserve_bytes));
    void *work = space(work_bytes), *reserve = space(reserve_bytes);

    Results r = blank_results(&n);
#define FORWARD_ARGS handle, n.d, steps, xs, n.x->p, DP(n.hx), DP(n.cx), DP(n.w), ys, r.y->p, DP(r.hy), DP(r.cy), work, work_bytes
    OK(miopenRNNForwardInference(FORWARD_ARGS));
    check_forward(&n, &r, 0);
    r = blank_results(&n);
    BAD(miopenRNNForwardTraining(FORWARD_ARGS, reserve, reserve_bytes - 1));
    OK(miopenRNNForwardTraining(FORWARD_ARGS, reserve, reserve_bytes));
    check_forward(&n, &r, 0);
    OK(miopenRNNBackwardData(handle, n.d, steps, ys, r.y->p, ys, n.y->p, DP(n.hy), DP(n.cy), DP(n.w), DP(n.hx), DP(n.cx), xs, r.dx->p, DP(r.dhx), DP(r.dcx),
                             work, work_bytes, reserve, reserve_bytes));
    OK(miopenRNNBackwardWeights(handle, n.d, steps, xs, n.x->p, DP(n.hx), ys, r.y->p, DP(r.dw), work, work_bytes, reserve, reserve_bytes));
    check_backward(&n, &r);
    OK(miopenDestroyRNNDescriptor(n.d));
}

TEST(rnn_lstm_by_steps) { check_by_steps((Net){miopenLSTM, 2, 2, false, true, {3, 2, 1}, miopenRNNDataSeqMajorNotPadded}); }
TEST(rnn_relu_by_steps) { check_by_steps((Net){miopenRNNRELU, 1, hidden, true, false, {3, 3, 1}, miopenRNNDataSeqMajorPadded}); }

static miopenSeqTensorDescriptor_t sequence(const Net *n, int features, float marker) {
    miopenSeqTensorDescriptor_t d;
    miopenRNNBaseLayout_t layout;
    miopenDataType_t type;
    int sizes[3], lengths[batch];
    float got;
    OK(miopenCreateSeqTensorDescriptor(&d));
    BAD(miopenSetRNNDataSeqTensorDescriptor(d, miopenFloat, n->layout, steps - 1, batch, features, n->lengths, NULL));
    OK(miopenSetRNNDataSeqTensorDescriptor(d, miopenFloat, n->layout, steps, batch, features, n->lengths, &marker));
    OK(miopenGetRNNDataSeqTensorDescriptor(d, &type, &layout, sizes, sizes + 1, sizes + 2, batch, lengths, &got));
    CHECK(type == miopenFloat && layout == n->layout && got == marker && !memcmp(lengths, n->lengths, sizeof lengths));
    CHECK(sizes[0] == steps && sizes[1] == batch && sizes[2] == features);
    return d;
}

/* Runs the three passes, or with inference only the first. */
static Results run_sequences(const Net *n, miopenRNNFWDMode_t mode) {
    miopenSeqTensorDescriptor_t x = sequence(n, n->inputs, 0), y = sequence(n, n->directions * hidden, -2);
    size_t work_bytes, reserve_bytes;
    OK(miopenGetRNNTempSpaceSizes(handle, n->d, x, mode, &work_bytes, &reserve_bytes));
    CHECK((reserve_bytes == 0) == (mode == miopenRNNInference));
    void *work = space(work_bytes), *reserve = space(reserve_bytes);
    Results r = blank_results(n);
#define SPACES n->w->bytes, work, work_bytes, reserve, reserve_bytes
    OK(miopenRNNForward(handle, n->d, mode, x, n->x->p, DP(n->hx), r.hy->p, DP(n->cx), r.cy->p, y, r.y->p, n->w->p, SPACES));
    if (mode == miopenRNNTraining) {
        OK(miopenRNNBackwardSeqData(handle, n->d, y, r.y->p, n->y->p, DP(n->hx), n->hy->p, r.dhx->p, DP(n->cx), n->cy->p, r.dcx->p, x, r.dx->p, n->w->p, SPACES));
        OK(miopenRNNBackwardWeightsSeqTensor(handle, n->d, x, n->x->p, DP(n->hx), y, r.y->p, r.dw->p, SPACES));
    }
    OK(miopenDestroySeqTensorDescriptor(x));
    OK(miopenDestroySeqTensorDescriptor(y));
    return r;
}

static void check_sequences(Net n) {
    prepare(&n);
    Results r = run_sequences(&n, miopenRNNTraining);
    check_forward(&n, &r, -2);
    check_backward(&n, &r);
}

TEST(rnn_gru_sequences) { check_sequences((Net){miopenGRU, 2, 4, false, true, {2, 3, 1}, miopenRNNDataBatchMajorPadded}); }
TEST(rnn_tanh_sequences) { check_sequences((Net){miopenRNNTANH, 1, 2, false, true, {3, 3, 3}, miopenRNNDataSeqMajorNotPadded}); }

TEST(rnn_dropout) {
    Net n = {miopenGRU, 1, 2, false, true, {3, 3, 3}, miopenRNNDataSeqMajorPadded};
    miopenDropoutDescriptor_t dropout, got;
    miopenRNNMode_t cell;
    miopenRNNAlgo_t algorithm;
    miopenRNNInputMode_t input;
    miopenRNNDirectionMode_t direction;
    miopenRNNBiasMode_t bias;
    miopenDataType_t type;
    int got_hidden, got_layers;
    prepare(&n);
    OK(miopenCreateDropoutDescriptor(&dropout));
    OK(miopenSetDropoutDescriptor(dropout, handle, 1, space(16), 16, 5, false, true, MIOPEN_RNG_PSEUDO_XORWOW));
    OK(miopenSetRNNDescriptor_V2(n.d, hidden, layers, dropout, miopenRNNlinear, miopenRNNunidirection, n.cell, miopenRNNwithBias, miopenRNNfundamental, miopenFloat));
    OK(miopenGetRNNDescriptor_V2(n.d, &got_hidden, &got_layers, &got, &input, &direction, &cell, &bias, &algorithm, &type));
    CHECK(got_hidden == hidden && got_layers == layers && got == dropout && type == miopenFloat);
    OK(miopenGetRNNDescriptor(n.d, &cell, &algorithm, &input, &direction, &bias, &got_hidden, &got_layers));
    CHECK(cell == miopenGRU && algorithm == miopenRNNfundamental && !input && !direction && bias);

    Results r = run_sequences(&n, miopenRNNInference);
    check_forward(&n, &r, 0);
    /* Dropping everything is having no input weights in the second layer. */
    r = run_sequences(&n, miopenRNNTraining);
    memset(n.w->v + offset_of(&n, false, 1, 0, false, 0), 0, gates(&n) * hidden * hidden * sizeof(double));
    check_forward(&n, &r, 0);
    EXPECT(r.dx, GRADIENT(n.x, loss(&n)));
}

TEST(rnn_weight_packing) {
    Net n = {miopenLSTM, 2, 5, false, true, {3, 3, 3}, miopenRNNDataSeqMajorPadded};
    prepare(&n);
    miopenTensorDescriptor_t x = F32(batch, n.inputs)->d, w = F32(1)->d, part = F32(1)->d;
    Tensor *copy = BLANK(n.w);
    size_t bytes, offset;
    OK(miopenGetRNNParamsSize(handle, n.d, x, &bytes, miopenFloat));
    CHECK(bytes == n.w->bytes);
    OK(miopenGetRNNParamsDescriptor(handle, n.d, x, w, miopenFloat));
    OK(miopenGetTensorNumBytes(w, &bytes));
    CHECK(bytes == n.w->bytes);
    FOR(layer, 2 * layers) FOR(id, 8) {
        Tensor *matrix = F32(hidden, columns(&n, layer / 2, id / 4)), *bias = F32(hidden);
        OK(miopenGetRNNLayerParamSize(handle, n.d, layer, x, id, &bytes));
        OK(miopenGetRNNLayerParamOffset(n.d, layer, x, id, part, &offset));
        CHECK(bytes == matrix->bytes && (int)offset == offset_of(&n, false, layer / 2, layer % 2, id / 4, id % 4));
        OK(miopenGetRNNLayerParam(handle, n.d, layer, x, w, n.w->p, id, part, matrix->p));
        EXPECT(matrix, n.w->v + offset);
        OK(miopenSetRNNLayerParam(handle, n.d, layer, x, w, copy->p, id, part, matrix->p));

        OK(miopenGetRNNLayerBiasSize(handle, n.d, layer, id, &bytes));
        OK(miopenGetRNNLayerBiasOffset(n.d, layer, x, id, part, &offset));
        CHECK(bytes == bias->bytes && (int)offset == offset_of(&n, true, layer / 2, layer % 2, id / 4, id % 4));
        OK(miopenGetRNNLayerBias(handle, n.d, layer, x, w, n.w->p, id, part, bias->p));
        EXPECT(bias, n.w->v + offset);
        OK(miopenSetRNNLayerBias(handle, n.d, layer, x, w, copy->p, id, part, bias->p));
    }
    EXPECT(copy, n.w->v);
    BAD(miopenGetRNNLayerParamOffset(n.d, 2 * layers, x, 0, part, &offset));
    BAD(miopenGetRNNLayerParamOffset(n.d, 0, x, 8, part, &offset));
}

/* MIOpen's own count of this network's reserve passes 2^31 at a batch of 583. */
TEST(rnn_sizes_do_not_wrap) {
    enum { length = 600 };
    miopenRNNDescriptor_t d;
    miopenTensorDescriptor_t xs[length];
    size_t work, reserve, before = 0;
    OK(miopenCreateRNNDescriptor(&d));
    OK(miopenSetRNNDescriptor(d, 128, 4, miopenRNNlinear, miopenRNNbidirection, miopenLSTM, miopenRNNwithBias, miopenRNNdefault, miopenFloat));
    FOR(i, 5) {
        int samples = ((int[]){100, 110, 582, 583, 2000})[i];
        xs[0] = F32(samples, 60)->d;
        FOR(t, length) xs[t] = xs[0];
        OK(miopenGetRNNWorkspaceSize(handle, d, length, xs, &work));
        OK(miopenGetRNNTrainingReserveSize(handle, d, length, xs, &reserve));
        size_t gate_bytes = sizeof(float) * 4 * 2 * length * samples * 4 * 128;
        CHECK(reserve > before && reserve > gate_bytes && reserve < 4 * gate_bytes && work < 4 * gate_bytes);
        before = reserve;
    }
    OK(miopenDestroyRNNDescriptor(d));
}
