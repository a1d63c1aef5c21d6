#include "harness.h"

static const double epsilon = 0.01, momentum = 0.25;

typedef struct {
    miopenBatchNormMode_t mode;
    Tensor *x, *y, *scale, *bias, *mean, *variance, *saved_mean, *inv_std;
} Norm;

static Norm norm_of(miopenBatchNormMode_t mode, miopenDataType_t type, enum layout layout) {
    Norm n = {mode, tensor(type, layout, DIMS(4, 3, 2, 5))};
    Tensor *derived = F32(1);
    miopenDataType_t derived_type;
    int dims[4];
    OK(miopenDeriveBNTensorDescriptor(derived->d, n.x->d, mode));
    OK(miopenGetTensorDescriptor(derived->d, &derived_type, dims, NULL));
    CHECK(derived_type == miopenFloat && dims[0] == 1 && dims[1] == 3 && dims[3] == (mode == miopenBNSpatial ? 1 : 5));
    n.scale = positive(tensor(miopenFloat, PACKED, 4, dims));
    n.y = BLANK(n.x), n.bias = like(n.scale), n.mean = like(n.scale), n.variance = positive(like(n.scale));
    n.saved_mean = BLANK(n.scale), n.inv_std = BLANK(n.scale);
    return n;
}

static Normalised trained(const Norm *n) { return batch_norm(n->mode, n->x, n->x->v, n->scale, n->bias, NULL, NULL, epsilon); }

#define HEAD(n) handle, n.mode, &one, &zero, DP(n.x), DP(n.y)
#define DESCS(n) n.scale->d, n.bias->d, n.mean->d, n.variance->d
#define AFFINE(n) n.scale->p, n.bias->p
#define SAVED(n) n.saved_mean->p, n.inv_std->p

TEST(batchnorm_training) {
    miopenActivationDescriptor_t a = activation(miopenActivationLEAKYRELU, 0.1, 0, 0);
    FOR(variant, 5) {
        Norm n = norm_of(variant != 1, variant == 2 ? miopenHalf : miopenFloat, variant == 2 ? CHANNELS_LAST : PACKED);
        bool apart = variant == 2 || variant == 4;
        Tensor *next_mean = apart ? BLANK(n.mean) : n.mean, *next_variance = apart ? BLANK(n.mean) : n.variance;
        void *mean = n.mean->p, *variance = n.variance->p;
        if (variant == 0) OK(miopenBatchNormalizationForwardTraining(HEAD(n), n.scale->d, AFFINE(n), momentum, mean, variance, epsilon, SAVED(n)));
        if (variant == 1) OK(miopenBatchNormalizationForwardTraining_V2(HEAD(n), DESCS(n), AFFINE(n), momentum, mean, variance, epsilon, SAVED(n)));
        if (variant == 2)
            OK(miopenBatchNormalizationForwardTraining_V3(HEAD(n), DESCS(n), AFFINE(n), momentum, mean, variance, next_mean->p, next_variance->p, epsilon, SAVED(n)));
        if (variant == 3) OK(miopenBatchNormForwardTrainingActivation(HEAD(n), DESCS(n), AFFINE(n), momentum, mean, variance, epsilon, SAVED(n), a));
        if (variant == 4)
            OK(miopenBatchNormForwardTrainingActivation_V2(HEAD(n), DESCS(n), AFFINE(n), momentum, mean, variance, next_mean->p, next_variance->p, epsilon, SAVED(n), a));
        Normalised want = trained(&n);
        double samples = n.x->count / n.scale->count;
        EXPECT(n.y, leaky(want.y, n.y->count, variant >= 3 ? 0.1 : 1));
        EXPECT(n.saved_mean, want.mean);
        EXPECT(n.inv_std, want.inv_std);
        EXPECT(next_mean, blended(want.mean, momentum, 1 - momentum, n.mean));
        EXPECT(next_variance, blended(want.variance, momentum * samples / (samples - 1), 1 - momentum, n.variance));
        if (apart) UNTOUCHED(n.mean);
    }
}

TEST(batchnorm_inference) {
    miopenActivationDescriptor_t a = activation(miopenActivationLEAKYRELU, 0.1, 0, 0);
    FOR(variant, 5) {
        Norm n = norm_of(variant != 1, miopenFloat, PACKED);
        Normalised want = batch_norm(n.mode, n.x, n.x->v, n.scale, n.bias, n.mean, n.variance, epsilon);
        void *mean = n.mean->p, *variance = n.variance->p, *inv_std = holding(n.inv_std, want.inv_std)->p;
        if (variant == 0) OK(miopenBatchNormalizationForwardInference(HEAD(n), n.scale->d, AFFINE(n), mean, variance, epsilon));
        if (variant == 1) OK(miopenBatchNormalizationForwardInference_V2(HEAD(n), DESCS(n), AFFINE(n), mean, variance, epsilon));
        if (variant == 2) OK(miopenBatchNormalizationForwardInferenceInvVariance(HEAD(n), DESCS(n), AFFINE(n), mean, inv_std));
        if (variant == 3) OK(miopenBatchNormForwardInferenceActivation(HEAD(n), DESCS(n), AFFINE(n), mean, variance, epsilon, a));
        if (variant == 4) OK(miopenBatchNormForwardInferenceActivationInvVariance(HEAD(n), DESCS(n), AFFINE(n), mean, inv_std, a));
        EXPECT(n.y, leaky(want.y, n.y->count, variant >= 3 ? 0.1 : 1));
    }
    Norm n = norm_of(miopenBNSpatial, miopenFloat, PACKED);
    BAD(miopenBatchNormalizationForwardInference(HEAD(n), n.scale->d, AFFINE(n), n.mean->p, NULL, epsilon));
    BAD(miopenBatchNormalizationForwardInference(HEAD(n), n.x->d, AFFINE(n), NULL, NULL, epsilon));
    OK(miopenBatchNormalizationForwardInference(HEAD(n), n.scale->d, AFFINE(n), NULL, NULL, epsilon));
    EXPECT(n.y, trained(&n).y);
}

TEST(batchnorm_backward) {
    miopenActivationDescriptor_t a = activation(miopenActivationLEAKYRELU, 0.1, 0, 0);
    FOR(variant, 4) {
        Norm n = norm_of(variant != 1, miopenFloat, PACKED);
        Tensor *dy = like(n.x), *dx = like(n.x), *dscale = like(n.scale), *dbias = like(n.scale);
        void *mean = variant % 2 ? NULL : holding(n.saved_mean, trained(&n).mean)->p;
        void *inv_std = variant % 2 ? NULL : holding(n.inv_std, trained(&n).inv_std)->p;
        float alpha = 1 + (variant == 1), beta = variant == 1;
#define GRADIENTS handle, n.mode, &alpha, &zero, &one, &beta, DP(n.x), DP(dy), DP(dx)
        if (variant == 0) OK(miopenBatchNormalizationBackward(GRADIENTS, n.scale->d, n.scale->p, dscale->p, dbias->p, epsilon, mean, inv_std));
        if (variant == 1) OK(miopenBatchNormalizationBackward_V2(GRADIENTS, DESCS(n), n.scale->p, dscale->p, dbias->p, epsilon, mean, inv_std));
        if (variant >= 2) OK(miopenBatchNormBackwardActivation(GRADIENTS, DESCS(n), AFFINE(n), dscale->p, dbias->p, epsilon, mean, inv_std, a));
#define LOSS dot(leaky(trained(&n).y, dy->count, variant >= 2 ? 0.1 : 1), dy)
        EXPECT(dx, blended(GRADIENT(n.x, LOSS), alpha, 0, dx));
        EXPECT(dscale, blended(GRADIENT(n.scale, LOSS), 1, beta, dscale));
        EXPECT(dbias, blended(GRADIENT(n.bias, LOSS), 1, beta, dbias));
    }
}

/* Normalises runs of `length` elements. Each weight and bias, if any, serves `repeat` neighbours. */
static Normalised by_rows(const double *x, int count, int length, bool rms, const Tensor *weight, const Tensor *bias, int repeat) {
    Normalised n = {doubles(count), doubles(count), doubles(count), doubles(count)};
    if (!rms) FOR(i, count) n.mean[i / length] += x[i] / length;
    FOR(i, count) n.variance[i / length] += pow(x[i] - n.mean[i / length], 2) / length;
    FOR(i, count) {
        n.inv_std[i / length] = 1 / sqrt(n.variance[i / length] + epsilon);
        n.y[i] = (x[i] - n.mean[i / length]) * n.inv_std[i / length];
        if (weight) n.y[i] *= weight->v[i / repeat % weight->count];
        if (bias) n.y[i] += bias->v[i / repeat % bias->count];
    }
    return n;
}

TEST(layernorm_family) {
    FOR(affine, 2) FOR(kind, 3) {
        bool grouped = kind == 2;
        Tensor *x = F32(3, 4, 5), *x2 = like(x), *y = BLANK(x), *weight = grouped ? F32(4) : F32(4, 5), *bias = like(weight);
        Tensor *mean = grouped ? F32(3, 2) : F32(3), *rstd = like(mean);
        if (kind == 0) OK(miopenLayerNormForward(handle, affine, DP(x), DP(weight), DP(bias), epsilon, 1, DP(y), DP(mean), DP(rstd)));
        if (kind == 1) OK(miopenAddLayerNormForward(handle, 2 + affine, DP(x), DP(x2), DP(weight), DP(bias), epsilon, 1, DP(y), DP(mean), DP(rstd)));
        if (grouped) OK(miopenGroupNormForward(handle, affine, DP(x), DP(weight), DP(bias), 2, epsilon, DP(y), DP(mean), DP(rstd)));
        Normalised want = by_rows(blended(x->v, 1, kind == 1, x2), 60, grouped ? 10 : 20, false, affine ? weight : NULL, affine ? bias : NULL, grouped ? 5 : 1);
        EXPECT(y, want.y);
        EXPECT(mean, want.mean);
        EXPECT(rstd, want.inv_std);
        BAD(miopenLayerNormForward(handle, MIOPEN_WEIGHT_BIAS_T5, DP(x), DP(weight), DP(bias), epsilon, 1, DP(y), DP(mean), DP(rstd)));
        BAD(miopenGroupNormForward(handle, affine, DP(x), DP(weight), DP(bias), 3, epsilon, DP(y), DP(mean), DP(rstd)));
    }
}

TEST(layernorm_t5) {
    FOR(affine, 2) {
        miopenNormMode_t mode = MIOPEN_ELEMENTWISE_AFFINE_T5 + affine;
        Tensor *x = F32(2, 3, 7), *y = BLANK(x), *dy = like(x), *dx = BLANK(x), *weight = F32(7), *dw = like(weight), *rstd = F32(2, 3);
        size_t bytes;
#define T5 by_rows(x->v, 42, 7, true, affine ? weight : NULL, NULL, 1)
        OK(miopenT5LayerNormForward(handle, mode, DP(x), DP(weight), epsilon, DP(y), DP(rstd)));
        EXPECT(y, T5.y);
        EXPECT(rstd, T5.inv_std);
        OK(miopenGetT5LayerNormBackwardWorkspaceSize(handle, mode, dy->d, x->d, weight->d, rstd->d, dx->d, dw->d, &bytes));
        OK(miopenT5LayerNormBackward(handle, mode, space(bytes), bytes, DP(dy), DP(x), DP(weight), DP(rstd), DP(dx), DP(dw)));
        EXPECT(dx, GRADIENT(x, dot(T5.y, dy)));
        EXPECT(dw, affine ? GRADIENT(weight, dot(T5.y, dy)) : dw->v);
    }
}
