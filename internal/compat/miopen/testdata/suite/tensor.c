#include "harness.h"

TEST(tensor_descriptors) {
    miopenTensorDescriptor_t d;
    miopenDataType_t type;
    int n, c, h, w, s[5], dims[5], rank;
    size_t bytes;
    OK(miopenCreateTensorDescriptor(&d));
    OK(miopenSet4dTensorDescriptorEx(d, miopenHalf, 2, 3, 4, 5, 100, 30, 6, 1));
    OK(miopenGet4dTensorDescriptor(d, &type, &n, &c, &h, &w, s, s + 1, s + 2, s + 3));
    CHECK(type == miopenHalf && n == 2 && c == 3 && h == 4 && w == 5 && s[0] == 100 && s[1] == 30 && s[2] == 6 && s[3] == 1);
    OK(miopenGetTensorNumBytes(d, &bytes));
    CHECK(bytes == 2 * (100 + 60 + 18 + 4 + 1));

    OK(miopenSetNdTensorDescriptorWithLayout(d, miopenBFloat16, miopenTensorNDHWC, (int[]){2, 3, 4, 5, 6}, 5));
    OK(miopenGetTensorDescriptorSize(d, &rank));
    OK(miopenGetTensorDescriptor(d, &type, dims, s));
    CHECK(rank == 5 && type == miopenBFloat16 && !memcmp(dims, (int[]){2, 3, 4, 5, 6}, sizeof dims) && !memcmp(s, (int[]){360, 1, 90, 18, 3}, sizeof s));

    OK(miopenSetTensorDescriptorV2(d, miopenFloat, 2, (size_t[]){3, 2}, (size_t[]){(size_t)1 << 33, 1}));
    BAD(miopenGetTensorDescriptor(d, &type, dims, s));
    /* A dimension that an int cannot hold is never cut short. */
    BAD(miopenSetTensorDescriptorV2(d, miopenFloat, 1, (size_t[]){((size_t)1 << 32) + 1}, NULL));
    BAD(miopenSet4dTensorDescriptor(d, miopenFloat, 1, 0, 1, 1));
    BAD(miopenSet4dTensorDescriptor(d, miopenFloat, 1 << 30, 1 << 30, 1 << 30, 1 << 30));
    BAD(miopenSet4dTensorDescriptor(d, (miopenDataType_t)4, 1, 1, 1, 1));
    BAD(miopenSetTensorDescriptor(d, miopenFloat, 9, dims, NULL));
    BAD(miopenSetTensorDescriptor(d, miopenFloat, 1, dims, (int[]){-1}));
    RETURNS(miopenStatusNotImplemented, miopenSetNdTensorDescriptorWithLayout(d, miopenHalf, miopenTensorNCHWc4, (int[]){1, 4, 1, 1}, 4));
    OK(miopenGetTensorNumBytes(d, &bytes));
    CHECK(bytes == 4 * (((size_t)1 << 34) + 2));
    OK(miopenDestroyTensorDescriptor(d));
}

TEST(tensor_binary_operations) {
    float first = 2, second = -0.5;
    FOR(op, 4) {
        Tensor *a = F32(2, 3, 4, 5), *b = F32(1, 3, 1, 5), *c = tensor(miopenFloat, GAPS, DIMS(2, 3, 4, 5));
        float beta = op % 2 ? 0.25 : 0;
        double *want = doubles(c->count);
        FOR(i, c->count) {
            double p = first * a->v[i], q = second * b->v[i / 20 % 3 * 5 + i % 5];
            want[i] = VALUES(p + q, p * q, fmin(p, q), fmax(p, q))[op];
        }
        if (!beta) filled(c, NAN);
        OK(miopenOpTensor(handle, op, &first, DP(a), &second, DP(b), &beta, DP(c)));
        EXPECT(c, blended(want, 1, beta, c));
        BAD(miopenOpTensor(handle, op, &first, DP(a), &second, DP(c), &beta, DP(b)));
    }
}

TEST(tensor_scalars_have_the_element_type) {
    uint16_t three = 0x4200, half = 0x3800;
    Tensor *t = tensor(miopenHalf, GAPS, DIMS(2, 3));
    OK(miopenSetTensor(handle, DP(t), &three));
    OK(miopenScaleTensor(handle, DP(t), &half));
    EXPECT(t, VALUES(1.5, 1.5, 1.5, 1.5, 1.5, 1.5));

    double alpha = 3, beta = -1;
    Tensor *x = tensor(miopenDouble, PACKED, DIMS(2, 3, 4, 5)), *y = tensor(miopenDouble, CHANNELS_LAST, DIMS(2, 3, 4, 5));
    OK(miopenTransformTensor(handle, &alpha, DP(x), &beta, DP(y)));
    EXPECT(y, blended(x->v, alpha, beta, y));
}

TEST(tensor_cat) {
    Tensor *a = F32(2, 1, 3), *b = tensor(miopenFloat, GAPS, DIMS(2, 2, 3)), *y = F32(2, 3, 3);
    miopenTensorDescriptor_t descs[] = {a->d, b->d};
    const void *data[] = {a->p, b->p};
    double want[18];
    FOR(i, 18) want[i] = i % 9 < 3 ? a->v[i / 9 * 3 + i % 9] : b->v[i / 9 * 6 + i % 9 - 3];
    BAD(miopenCatForward(handle, 1, descs, data, DP(y), 1));
    BAD(miopenCatForward(handle, 2, descs, data, DP(y), 2));
    UNTOUCHED(y);
    OK(miopenCatForward(handle, 2, descs, data, DP(y), 1));
    EXPECT(y, want);
}

static double *activated(miopenActivationMode_t mode, const Tensor *x) {
    double *y = doubles(x->count);
    FOR(i, x->count) y[i] = activate(mode, 0.3, 0.7, 2.5, x->v[i]);
    return y;
}

TEST(activation_every_mode) {
    FOR(mode, miopenActivationCLAMP + 1) {
        miopenActivationDescriptor_t d = activation(mode, 0.3, 0.7, 2.5);
        miopenActivationMode_t got;
        double a, b, c;
        OK(miopenGetActivationDescriptor(d, &got, &a, &b, &c));
        CHECK((int)got == mode && a == 0.3 && b == 0.7 && c == 2.5);

        Tensor *x = F32(2, 3, 2, 4), *y = BLANK(x), *dy = like(x), *dx = like(x);
        FOR(i, x->count) x->v[i] += 1.0 / 64; /* off the kinks */
        holding(x, x->v);
        float alpha = 2, beta = mode % 2;
        OK(miopenActivationForward(handle, d, &one, DP(x), &zero, DP(y)));
        EXPECT(y, activated(mode, x));
        OK(miopenActivationBackward(handle, d, &alpha, DP(y), DP(dy), DP(x), &beta, DP(dx)));
        EXPECT(dx, blended(GRADIENT(x, dot(activated(mode, x), dy)), alpha, beta, dx));
        OK(miopenDestroyActivationDescriptor(d));
    }
}

TEST(activation_in_place) {
    miopenActivationDescriptor_t d = activation(miopenActivationELU, 0.3, 0, 0);
    Tensor *x = positive(F32(7)), *dy = like(x);
    x->v[2] = -0.5;
    holding(x, x->v);
    OK(miopenActivationForward(handle, d, &one, DP(x), &zero, DP(x)));
    OK(miopenActivationBackward(handle, d, &one, DP(x), DP(dy), DP(x), &zero, DP(dy)));
    EXPECT(dy, GRADIENT(x, dot(activated(miopenActivationELU, x), dy)));
}

TEST(softmax_every_mode) {
    FOR(mode, 2) FOR(algorithm, 3) {
        Tensor *x = F32(2, 5, 2, 3), *y = BLANK(x), *dy = like(x), *dx = like(x);
        bool logarithm = algorithm == MIOPEN_SOFTMAX_LOG;
        float alpha = 0.5;
        OK(miopenSoftmaxForward_V2(handle, &one, DP(x), &zero, DP(y), algorithm, mode));
        EXPECT(y, softmax(x, mode, logarithm));
        OK(miopenSoftmaxBackward_V2(handle, &alpha, DP(y), DP(dy), &one, DP(dx), algorithm, mode));
        EXPECT(dx, blended(GRADIENT(x, dot(softmax(x, mode, logarithm), dy)), alpha, 1, dx));
    }
    Tensor *x = tensor(miopenFloat, CHANNELS_LAST, DIMS(2, 5, 2, 3)), *y = BLANK(x), *dy = like(x), *dx = BLANK(x);
    OK(miopenSoftmaxForward(handle, &one, DP(x), &zero, DP(y)));
    EXPECT(y, softmax(x, MIOPEN_SOFTMAX_MODE_CHANNEL, false));
    OK(miopenSoftmaxBackward(handle, &one, DP(y), DP(dy), &zero, DP(dx)));
    EXPECT(dx, GRADIENT(x, dot(softmax(x, MIOPEN_SOFTMAX_MODE_CHANNEL, false), dy)));
}

/* Reduces the first and last axes of [2, 3, 4]. */
static void reduce(miopenReduceTensorOp_t op, const Tensor *a, double *values, double *positions) {
    FOR(row, 3) {
        double sum = 0, product = 1, absolute = 0, squares = 0, best = -INFINITY;
        FOR(k, 8) {
            double v = a->v[k / 4 * 12 + row * 4 + k % 4];
            double merit = op == MIOPEN_REDUCE_TENSOR_MIN ? -v : op == MIOPEN_REDUCE_TENSOR_AMAX ? fabs(v) : v;
            sum += v, product *= v, absolute += fabs(v), squares += v * v;
            if (merit > best) best = merit, positions[row] = k;
        }
        values[row] = VALUES(sum, product, -best, best, best, sum / 8, absolute, sqrt(squares))[op];
    }
}

TEST(reduce_every_operation) {
    FOR(op, 8) {
        miopenReduceTensorDescriptor_t d;
        miopenReduceTensorOp_t got_op;
        miopenDataType_t compute;
        miopenNanPropagation_t nan;
        miopenReduceTensorIndices_t wanted;
        miopenIndicesType_t index_type;
        OK(miopenCreateReduceTensorDescriptor(&d));
        OK(miopenSetReduceTensorDescriptor(d, op, op ? miopenFloat : miopenDouble, MIOPEN_PROPAGATE_NAN, MIOPEN_REDUCE_TENSOR_FLATTENED_INDICES,
                                           MIOPEN_32BIT_INDICES));
        OK(miopenGetReduceTensorDescriptor(d, &got_op, &compute, &nan, &wanted, &index_type));
        CHECK((int)got_op == op && compute == (op ? miopenFloat : miopenDouble) && nan == MIOPEN_PROPAGATE_NAN && wanted && !index_type);

        Tensor *a = F32(2, 3, 4), *c = F32(1, 3, 1), *indices = tensor(miopenInt32, PACKED, DIMS(3));
        size_t index_bytes, bytes;
        float alpha = op % 2 + 1, beta = op % 3;
        double want[3], positions[3];
        reduce(op, a, want, positions);
        OK(miopenGetReductionIndicesSize(handle, d, a->d, c->d, &index_bytes));
        OK(miopenGetReductionWorkspaceSize(handle, d, a->d, c->d, &bytes));
        CHECK(index_bytes == (op >= MIOPEN_REDUCE_TENSOR_MIN && op <= MIOPEN_REDUCE_TENSOR_AMAX ? 12 : 0));
        if (index_bytes) BAD(miopenReduceTensor(handle, d, indices->p, 11, space(bytes), bytes, &alpha, DP(a), &beta, DP(c)));
        OK(miopenReduceTensor(handle, d, indices->p, index_bytes, space(bytes), bytes, &alpha, DP(a), &beta, DP(c)));
        EXPECT(c, blended(want, alpha, beta, c));
        EXPECT(indices, index_bytes ? positions : indices->v);
        OK(miopenDestroyReduceTensorDescriptor(d));
    }
}

TEST(reduce_norm_whose_squares_overflow) {
    miopenReduceTensorDescriptor_t d;
    Tensor *a = holding(F32(1, 2), VALUES(3e20, 4e20)), *c = F32(1, 1);
    float alpha = 1, beta = 0;
    size_t bytes;
    OK(miopenCreateReduceTensorDescriptor(&d));
    OK(miopenSetReduceTensorDescriptor(d, MIOPEN_REDUCE_TENSOR_NORM2, miopenFloat, MIOPEN_PROPAGATE_NAN, MIOPEN_REDUCE_TENSOR_NO_INDICES, MIOPEN_32BIT_INDICES));
    OK(miopenGetReductionWorkspaceSize(handle, d, a->d, c->d, &bytes));
    OK(miopenReduceTensor(handle, d, NULL, 0, space(bytes), bytes, &alpha, DP(a), &beta, DP(c)));
    EXPECT(c, VALUES(5e20));
    OK(miopenDestroyReduceTensorDescriptor(d));
}

TEST(reduce_one_axis) {
    Tensor *x = holding(F32(2, 3), VALUES(1, NAN, 4, -2, 7, 3)), *y = F32(2), *at = tensor(miopenInt32, PACKED, DIMS(2));
    size_t bytes;
    OK(miopenGetSumWorkspaceSize(handle, x->d, 1, y->d, &bytes));
    OK(miopenSumForward(handle, MIOPEN_SUM_PROPAGATE_NAN, space(bytes), bytes, DP(x), 1, DP(y)));
    EXPECT(y, VALUES(NAN, 8));
    OK(miopenSumForward(handle, MIOPEN_SUM_NOT_PROPAGATE_NAN, space(bytes), bytes, DP(x), 1, DP(y)));
    EXPECT(y, VALUES(5, 8));
    BAD(miopenSumForward(handle, MIOPEN_SUM_PROPAGATE_NAN, space(bytes), bytes, DP(x), 2, DP(y)));

    holding(x, VALUES(1, 0, 4, -2, 7, 3));
    OK(miopenReduceExtremeForward(handle, DP(x), 1, MIOPEN_REDUCE_EXTREME_MAX, DP(y), DP(at)));
    EXPECT(y, VALUES(4, 7));
    EXPECT(at, VALUES(2, 1));
    OK(miopenReduceExtremeForward(handle, DP(x), 1, MIOPEN_REDUCE_EXTREME_ARGMIN, NULL, NULL, DP(at)));
    EXPECT(at, VALUES(1, 0));
}
