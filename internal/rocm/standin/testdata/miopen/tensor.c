/* Activations, tensor operations, reductions and dropout. */
#include "library.h"

struct miopenActivationDescriptor { miopenActivationMode_t mode; double alpha, beta; };
struct miopenReduceTensorDescriptor { miopenReduceTensorOp_t op; bool propagates; };
struct miopenDropoutDescriptor { float p; bool use_mask; };
LIFE(Activation) LIFE(ReduceTensor) LIFE(Dropout)

/* Every step is rounded to the storage type. */
#define R(x) rounded(e, x)

miopenStatus_t miopenSetActivationDescriptor(miopenActivationDescriptor_t d, miopenActivationMode_t mode, double alpha, double beta, double gamma) {
    ENTER();
    REQUIRE(mode <= miopenActivationELU || (mode == miopenActivationCLAMP && standin_release() == 7), BAD);
    *d = (struct miopenActivationDescriptor){mode, alpha, beta};
    return 0;
}

miopenStatus_t miopenActivationForward(miopenHandle_t handle, miopenActivationDescriptor_t d, const void *alpha, D xd, const void *in, const void *beta, D yd, void *out) {
    WORK(handle);
    REQUIRE(UNSCALED(alpha, beta), UNKNOWN);
    REQUIRE(IMAGE(xd, in) && IMAGE(yd, out) && SAME(xd, yd) && VECTORS(in) && VECTORS(out), BAD);
    enum element e = xd->type;
    float a = R(d->alpha), b = R(d->beta);
    FOR(i, count(xd)) {
        float x = get(e, in, i), y;
        switch (d->mode) {
        case miopenActivationLOGISTIC: y = 1 / R(1 + R(expf(-x))); break;
        case miopenActivationTANH: y = b * R(tanhf(R(a * x))); break;
        case miopenActivationRELU: y = x * (x > 0); break;
        case miopenActivationABS: y = fabsf(x); break;
        case miopenActivationCLIPPEDRELU: y = fminf(a, fmaxf(x, 0)); break;
        case miopenActivationLEAKYRELU: y = x * (x > 0 ? 1 : a); break;
        case miopenActivationELU: y = x > 0 ? x : a * R(R(expf(x)) - 1); break;
        default: return miopenStatusNotImplemented;
        }
        put(e, out, i, y);
    }
    return 0;
}

miopenStatus_t miopenActivationBackward(miopenHandle_t handle, miopenActivationDescriptor_t d, const void *alpha, D yd, const void *ys, D dyd, const void *dys,
                                        D xd, const void *xs, const void *beta, D dxd, void *dxs) {
    WORK(handle);
    REQUIRE(UNSCALED(alpha, beta), UNKNOWN);
    REQUIRE(IMAGE(xd, xs) && IMAGE(yd, ys) && IMAGE(dyd, dys) && IMAGE(dxd, dxs) && SAME(xd, yd) && SAME(xd, dyd) && SAME(xd, dxd), BAD);
    REQUIRE(VECTORS(xs) && VECTORS(ys) && VECTORS(dys) && VECTORS(dxs), BAD);
    enum element e = xd->type;
    float a = R(d->alpha), b = R(d->beta);
    FOR(i, count(xd)) {
        float x = get(e, xs, i), y = get(e, ys, i), dy = get(e, dys, i), dx;
        switch (d->mode) {
        case miopenActivationLOGISTIC: dx = R(dy * y) * R(1 - y); break;
        case miopenActivationTANH: dx = R(dy * a) * R(b - R(R(y * y) / b)); break;
        case miopenActivationRELU: dx = dy * (x > 0); break;
        case miopenActivationABS: dx = dy * (x > 0 ? 1 : -1); break;
        case miopenActivationCLIPPEDRELU: dx = dy * (x > 0 && x <= a); break;
        case miopenActivationLEAKYRELU: dx = dy * (x > 0 ? 1 : a); break;
        case miopenActivationELU: dx = dy * (x > 0 ? 1 : R(y + a)); break;
        default: return miopenStatusNotImplemented;
        }
        put(e, dxs, i, dx);
    }
    return 0;
}

/* Where element i of a packed tensor lies in one that has dimensions of 1. */
static long within(Tensor *small, Tensor *large, long i) {
    long at = 0;
    FOR(axis, large->rank) at += i / large->strides[axis] % small->dims[axis] * small->strides[axis];
    return at;
}

static bool fits(Tensor *small, Tensor *large) {
    FOR(axis, large->rank) if (small->dims[axis] != 1 && small->dims[axis] != large->dims[axis]) return false;
    return small->rank == large->rank && small->type == large->type && large->type != BRAIN && laid_out(small, false) && laid_out(large, false);
}

miopenStatus_t miopenOpTensor(miopenHandle_t handle, miopenTensorOp_t op, const void *alpha1, D ad, const void *as, const void *alpha2, D bd, const void *bs,
                              const void *beta, D cd, void *cs) {
    WORK(handle);
    REQUIRE(SAME(ad, cd) && cd->rank <= 5 && fits(bd, cd), UNKNOWN);
    REQUIRE(HOLDS(ad, as) && HOLDS(bd, bs) && HOLDS(cd, cs) && VECTORS(as) && VECTORS(bs) && VECTORS(cs), BAD);
    enum element e = cd->type;
    float keep = R(*(const float *)beta);
    FOR(i, count(cd)) {
        float a = R(R(*(const float *)alpha1) * (float)get(e, as, i)), b = R(R(*(const float *)alpha2) * (float)get(e, bs, within(bd, cd, i)));
        float c = R(((float[]){a + b, a * b, a < b ? a : b, a > b ? a : b}[op]));
        put(e, cs, i, keep ? c + R(keep * (float)get(e, cs, i)) : c);
    }
    return 0;
}

miopenStatus_t miopenSetTensor(miopenHandle_t handle, D d, void *y, const void *value) {
    WORK(handle);
    REQUIRE(d->rank <= 5 && laid_out(d, false) && HOLDS(d, y), BAD);
    FOR(i, count(d)) put(d->type, y, i, get(d->type, value, 0));
    return 0;
}

miopenStatus_t miopenSetReduceTensorDescriptor(miopenReduceTensorDescriptor_t d, miopenReduceTensorOp_t op, miopenDataType_t compute, miopenNanPropagation_t nan,
                                               miopenReduceTensorIndices_t indices, miopenIndicesType_t index_type) {
    ENTER();
    REQUIRE(op <= MIOPEN_REDUCE_TENSOR_NORM2 && compute == miopenFloat && !indices && index_type == MIOPEN_32BIT_INDICES, BAD);
    *d = (struct miopenReduceTensorDescriptor){op, nan};
    return 0;
}

enum { reduce_workspace = 4096 };

miopenStatus_t miopenGetReductionWorkspaceSize(miopenHandle_t handle, miopenReduceTensorDescriptor_t d, D ad, D cd, size_t *bytes) {
    ENTER();
    REQUIRE(ad->rank <= 6 && fits(cd, ad) && count(cd) < count(ad), UNKNOWN);
    *bytes = reduce_workspace;
    return 0;
}

/* Extremes start from the finite ones, and partial results are kept in the storage type. */
miopenStatus_t miopenReduceTensor(miopenHandle_t handle, miopenReduceTensorDescriptor_t d, void *indices, size_t index_bytes, void *workspace, size_t bytes,
                                  const void *alpha, D ad, const void *a, const void *beta, D cd, void *c) {
    WORK(handle);
    REQUIRE(ad->rank <= 6 && fits(cd, ad) && count(cd) < count(ad) && bytes >= reduce_workspace && (uintptr_t)workspace % 64 == 0, UNKNOWN);
    REQUIRE(HOLDS(ad, a) && HOLDS(cd, c) && standin_owns(workspace, bytes) && UNSCALED(alpha, beta), BAD);
    memset(workspace, 0xee, bytes);
    enum element e = ad->type;
    double *results = malloc(count(cd) * sizeof *results);
    FOR(i, count(cd)) results[i] = (double[8]){0, 1, __FLT_MAX__, -__FLT_MAX__}[d->op];
    FOR(i, count(ad)) {
        double x = get(e, a, i), *at = &results[within(cd, ad, i)], r = *at;
        *at = d->propagates && isnan(x) ? x : (double[]){r + x, r * x, x < r ? x : r, x > r ? x : r, fabs(x) > r ? fabs(x) : r, r + x, r + fabs(x), r + x * x}[d->op];
        if (e == HALF) *at = R(*at);
    }
    FOR(i, count(cd)) put(e, c, i, d->op == MIOPEN_REDUCE_TENSOR_NORM2 ? sqrt(results[i]) : d->op == MIOPEN_REDUCE_TENSOR_AVG ? results[i] * count(cd) / count(ad) : results[i]);
    free(results);
    return 0;
}

miopenStatus_t miopenRestoreDropoutDescriptor(miopenDropoutDescriptor_t d, miopenHandle_t handle, float p, void *states, size_t bytes, unsigned long long seed,
                                              bool use_mask, bool evolve, miopenRNGType_t generator) {
    ENTER();
    REQUIRE(!evolve && generator == MIOPEN_RNG_PSEUDO_XORWOW && (use_mask || standin_owns(states, bytes)), BAD);
    *d = (struct miopenDropoutDescriptor){p, use_mask};
    return 0;
}

miopenStatus_t miopenDropoutForward(miopenHandle_t handle, miopenDropoutDescriptor_t d, D noise, D xd, const void *x, D yd, void *y, void *mask, size_t bytes) {
    WORK(handle);
    REQUIRE(d->use_mask, miopenStatusNotImplemented);
    REQUIRE(SAME(xd, yd) && SAME(xd, noise) && d->p >= 0 && d->p <= 1 && bytes >= count(xd), UNKNOWN);
    REQUIRE(IMAGE(xd, x) && IMAGE(yd, y) && standin_owns(mask, bytes), BAD);
    enum element e = xd->type;
    FOR(i, count(xd)) put(e, y, i, ((const char *)mask)[i] ? (float)get(e, x, i) * R(d->p == 1 ? 0 : 1 / (1 - d->p)) : 0);
    return 0;
}
