#include "standin.h"

#include <miopen/miopen.h>

#define BAD miopenStatusBadParm

struct miopenTensorDescriptor {
    enum element type;
    int rank, dims[5], strides[5];
};
typedef const struct miopenTensorDescriptor Tensor;

struct miopenConvolutionDescriptor {
    int axes, pad[3], stride[3], dilation[3], groups, deterministic, pedantic;
};

typedef struct {
    struct miopenTensorDescriptor x, w, y;
    struct miopenConvolutionDescriptor conv;
    int pass;
} Problem;

struct miopenHandle {
    void *stream;
    Problem *found;
    int found_count;
};

struct miopenPoolingDescriptor { int mode, window[2], pad[2], stride[2], index_bytes; };
struct miopenLRNDescriptor { long size; double alpha, beta, k; };

static long count(Tensor *t) {
    long n = 1;
    FOR(i, t->rank) n *= t->dims[i];
    return n;
}

/* Unlike the engine, MIOpen reads the layout from every stride, those of dimensions of 1 too. */
static bool laid_out(Tensor *t, bool channels_last) {
    long stride = channels_last ? t->dims[1] : 1;
    for (int i = t->rank - 1; i >= 0; i--) {
        if (t->strides[i] != (channels_last && i == 1 ? 1 : stride)) return false;
        if (!channels_last || i != 1) stride *= t->dims[i];
    }
    return true;
}

#define HOLDS(t, data) standin_owns(data, count(t) * size_of((t)->type))
#define IMAGE(t, data) ((t)->rank == 4 && laid_out(t, false) && (t)->type != BRAIN && HOLDS(t, data))
#define UNSCALED(alpha, beta) (*(const float *)(alpha) == 1 && *(const float *)(beta) == 0)
#define WORK(handle)                                                          \
    ENTER();                                                                  \
    REQUIRE(standin_knows((handle)->stream), miopenStatusUnknownError);       \
    standin_use((handle)->stream)
#define LIFE(Name)                                                                                                              \
    miopenStatus_t miopenCreate##Name##Descriptor(miopen##Name##Descriptor_t *d) { ENTER(); *d = calloc(1, sizeof **d); return 0; } \
    miopenStatus_t miopenDestroy##Name##Descriptor(miopen##Name##Descriptor_t d) { ENTER(); free(d); return 0; }
LIFE(Tensor) LIFE(Convolution) LIFE(Pooling) LIFE(LRN)

miopenStatus_t miopenGetVersion(size_t *major, size_t *minor, size_t *patch) {
    ENTER();
    *major = getenv("STANDIN_OLD_LIBRARIES") ? 2 : 3, *minor = standin_release() == 7 ? 5 : 2, *patch = 0;
    return 0;
}

miopenStatus_t miopenCreateWithStream(miopenHandle_t *handle, hipStream_t stream) { ENTER(); *handle = calloc(1, sizeof **handle); return miopenSetStream(*handle, stream); }
miopenStatus_t miopenDestroy(miopenHandle_t handle) { ENTER(); free(handle->found), free(handle); return 0; }

miopenStatus_t miopenSetStream(miopenHandle_t handle, hipStream_t stream) {
    ENTER();
    REQUIRE(standin_knows(stream), BAD);
    handle->stream = stream;
    return 0;
}

miopenStatus_t miopenSetTensorDescriptor(miopenTensorDescriptor_t t, miopenDataType_t type, int rank, const int *dims, const int *strides) {
    ENTER();
    REQUIRE((type == miopenFloat || type == miopenHalf || type == miopenBFloat16) && rank >= 1 && rank <= 5, BAD);
    *t = (struct miopenTensorDescriptor){type == miopenFloat ? SINGLE : type == miopenHalf ? HALF : BRAIN, rank, {0}, {0}};
    FOR(i, rank) REQUIRE((t->dims[i] = dims[i]) > 0 && (t->strides[i] = strides[i]) > 0, BAD);
    return 0;
}

miopenStatus_t miopenInitConvolutionNdDescriptor(miopenConvolutionDescriptor_t c, int axes, const int *pad, const int *stride, const int *dilation, miopenConvolutionMode_t mode) {
    ENTER();
    REQUIRE((axes == 2 || axes == 3) && mode == miopenConvolution, BAD);
    *c = (struct miopenConvolutionDescriptor){.axes = axes, .groups = 1};
    FOR(i, axes) REQUIRE((c->pad[i] = pad[i]) >= 0 && (c->stride[i] = stride[i]) > 0 && (c->dilation[i] = dilation[i]) > 0, BAD);
    return 0;
}

miopenStatus_t miopenSetConvolutionGroupCount(miopenConvolutionDescriptor_t c, int groups) { ENTER(); c->groups = groups; return 0; }

miopenStatus_t miopenSetConvolutionAttribute(miopenConvolutionDescriptor_t c, miopenConvolutionAttrib_t attribute, int value) {
    ENTER();
    REQUIRE(attribute == MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC || (attribute == MIOPEN_CONVOLUTION_ATTRIB_MATH_TYPE && standin_release() == 7), BAD);
    *(attribute == MIOPEN_CONVOLUTION_ATTRIB_MATH_TYPE ? &c->pedantic : &c->deterministic) = value;
    return 0;
}

enum { FORWARD, DATA, WEIGHTS, gemm_workspace = 1024 };

static miopenStatus_t check(const Problem *p) {
    const struct miopenConvolutionDescriptor *c = &p->conv;
    REQUIRE(p->x.rank == c->axes + 2 && p->w.rank == p->x.rank && p->y.rank == p->x.rank && p->x.type == p->w.type && p->x.type == p->y.type, BAD);
    REQUIRE(p->x.dims[0] == p->y.dims[0] && p->x.dims[1] == p->w.dims[1] * c->groups && p->y.dims[1] == p->w.dims[0], BAD);
    FOR(i, c->axes) REQUIRE(p->y.dims[2 + i] == (p->x.dims[2 + i] + 2 * c->pad[i] - c->dilation[i] * (p->w.dims[2 + i] - 1) - 1) / c->stride[i] + 1, BAD);
    FOR(last, 2) if (laid_out(&p->x, last) && laid_out(&p->w, last) && laid_out(&p->y, last)) return 0;
    REQUIRE(!"one packed layout", miopenStatusNotImplemented);
}

/* Winograd's is the fastest and only a Find can run it; then GEMM, with a workspace; then a direct one. */
static miopenStatus_t find(miopenHandle_t handle, Problem p, void *data[3], int requested, int *returned, miopenConvAlgoPerf_t *results, void *workspace, size_t bytes) {
    REQUIRE(!check(&p) && HOLDS(&p.x, data[0]) && HOLDS(&p.w, data[1]) && HOLDS(&p.y, data[2]) && requested >= 3 && (bytes ? standin_owns(workspace, bytes) : !workspace), BAD);
    Tensor *result = p.pass == FORWARD ? &p.y : p.pass == DATA ? &p.x : &p.w;
    memset(data[(p.pass + 2) % 3], 0xee, count(result) * size_of(result->type));
    handle->found = realloc(handle->found, ++handle->found_count * sizeof p);
    handle->found[handle->found_count - 1] = p;
    *returned = 0;
    results[(*returned)++] = (miopenConvAlgoPerf_t){{miopenConvolutionFwdAlgoWinograd}, 1, 0};
    if (bytes >= gemm_workspace) results[(*returned)++] = (miopenConvAlgoPerf_t){{miopenConvolutionFwdAlgoGEMM}, 2, gemm_workspace};
    if (!getenv("STANDIN_NO_KERNELS")) results[(*returned)++] = (miopenConvAlgoPerf_t){{miopenConvolutionFwdAlgoDirect}, 3, 0};
    return 0;
}

/* Release 7 cuts single-precision factors to TF32 unless it is told not to. */
static double factor(const Problem *p, const void *data, long i) {
    union { float value; uint32_t bits; } x = {get(p->x.type, data, i)};
    if (standin_release() == 7 && !p->conv.pedantic) x.bits &= ~0x1fffu;
    return x.value;
}

static miopenStatus_t convolve(miopenHandle_t handle, Problem p, void *data[3], int algorithm, bool unscaled, void *workspace, size_t bytes) {
    bool found = false;
    FOR(i, handle->found_count) found = found || !memcmp(&handle->found[i], &p, sizeof p);
    REQUIRE(found, miopenStatusUnknownError);
    REQUIRE(unscaled, miopenStatusNotImplemented);
    REQUIRE(HOLDS(&p.x, data[0]) && HOLDS(&p.w, data[1]) && HOLDS(&p.y, data[2]) && (bytes ? standin_owns(workspace, bytes) : !workspace), BAD);
    REQUIRE(algorithm == 1 || algorithm == 3 || (algorithm == 0 && bytes >= gemm_workspace), BAD);
    if (algorithm == miopenConvolutionFwdAlgoWinograd) standin_enter("winograd");
    int out = (p.pass + 2) % 3, channels = p.w.dims[1], filters = p.w.dims[0];
    long size = count(out == 0 ? &p.x : out == 1 ? &p.w : &p.y), taps = count(&p.w) / filters / channels, places = count(&p.y) / p.y.dims[0] / filters;
    double *sums = calloc(size, sizeof *sums);
    FOR(place, places) FOR(tap, taps) {
        long x = 0, w = 0, y = 0, left = place, rest = tap;
        bool inside = true;
        for (int axis = p.x.rank - 1; axis >= 2; left /= p.y.dims[axis], rest /= p.w.dims[axis], axis--) {
            long i = left % p.y.dims[axis] * p.conv.stride[axis - 2] + rest % p.w.dims[axis] * p.conv.dilation[axis - 2] - p.conv.pad[axis - 2];
            inside &= i >= 0 && i < p.x.dims[axis];
            x += i * p.x.strides[axis], w += rest % p.w.dims[axis] * p.w.strides[axis], y += left % p.y.dims[axis] * p.y.strides[axis];
        }
        if (inside) FOR(n, p.x.dims[0]) FOR(k, filters) FOR(c, channels) {
            long at[3] = {x + n * p.x.strides[0] + (k / (filters / p.conv.groups) * channels + c) * p.x.strides[1],
                          w + k * p.w.strides[0] + c * p.w.strides[1], y + n * p.y.strides[0] + k * p.y.strides[1]};
            sums[at[out]] += factor(&p, data[(out + 1) % 3], at[(out + 1) % 3]) * factor(&p, data[(out + 2) % 3], at[(out + 2) % 3]);
        }
    }
    FOR(i, size) put(p.x.type, data[out], i, sums[i]);
    free(sums);
    return 0;
}

#define D miopenTensorDescriptor_t
#define PROBLEM(pass) (Problem){*xd, *wd, *yd, *c, pass}
#define PASS(Name, pass, Number,    query_first, query_second, first, second, result)                                                              \
    miopenStatus_t miopenConvolution##Name##GetWorkSpaceSize(miopenHandle_t handle, D query_first##d, D query_second##d,                           \
                                                             miopenConvolutionDescriptor_t c, D result##d, size_t *bytes) {                        \
        ENTER();                                                                                                                                   \
        *bytes = gemm_workspace;                                                                                                                   \
        return check(&PROBLEM(pass));                                                                                                              \
    }                                                                                                                                              \
    miopenStatus_t miopenFindConvolution##Name##Algorithm(miopenHandle_t handle, D first##d, const void *first, D second##d, const void *second,   \
                                                          miopenConvolutionDescriptor_t c, D result##d, void *result, int requested, int *returned, \
                                                          miopenConvAlgoPerf_t *results, void *workspace, size_t bytes, bool exhaustive) {         \
        WORK(handle);                                                                                                                              \
        return find(handle, PROBLEM(pass), (void *[]){(void *)x, (void *)w, (void *)y}, requested, returned, results, workspace, bytes);           \
    }                                                                                                                                              \
    miopenStatus_t miopenConvolution##Name(miopenHandle_t handle, const void *alpha, D first##d, const void *first, D second##d, const void *second, \
                                           miopenConvolutionDescriptor_t c, Number algorithm, const void *beta, D result##d, void *result,         \
                                           void *workspace, size_t bytes) {                                                                        \
        WORK(handle);                                                                                                                              \
        return convolve(handle, PROBLEM(pass), (void *[]){(void *)x, (void *)w, (void *)y}, algorithm, UNSCALED(alpha, beta), workspace, bytes);   \
    }
PASS(Forward, FORWARD, miopenConvFwdAlgorithm_t, w, x, x, w, y)
PASS(BackwardData, DATA, miopenConvBwdDataAlgorithm_t, y, w, y, w, x)
PASS(BackwardWeights, WEIGHTS, miopenConvBwdWeightsAlgorithm_t, y, x, y, x, w)

/* Visits, as i, the elements of channel c. */
#define IN_CHANNEL(t) for (long area = (t)->strides[1], j = 0, i; i = (j / area * (t)->dims[1] + c) * area + j % area, j < area * (t)->dims[0]; j++)

static void moments(Tensor *t, const void *x, long c, double *mean, double *variance) {
    double samples = count(t) / t->dims[1], sum = 0, squares = 0;
    IN_CHANNEL(t) sum += get(t->type, x, i);
    IN_CHANNEL(t) squares += pow(get(t->type, x, i) - sum / samples, 2);
    *mean = sum / samples, *variance = squares / samples;
}

#define PARAMETER(data) (pd->type == SINGLE && count(pd) == xd->dims[1] && HOLDS(pd, data))

miopenStatus_t miopenBatchNormalizationForwardTraining(miopenHandle_t handle, miopenBatchNormMode_t mode, void *alpha, void *beta, D xd, const void *x, D yd, void *y,
                                                       D pd, void *scale, void *bias, double momentum, void *running_mean, void *running_variance,
                                                       double epsilon, void *saved_mean, void *saved_inverse) {
    WORK(handle);
    REQUIRE(UNSCALED(alpha, beta), miopenStatusUnknownError);
    REQUIRE(mode == miopenBNSpatial && IMAGE(xd, x) && IMAGE(yd, y) && PARAMETER(scale) && PARAMETER(bias), BAD);
    REQUIRE((running_mean ? PARAMETER(running_mean) && PARAMETER(running_variance) : !running_variance) && !saved_mean == !saved_inverse, BAD);
    FOR(c, xd->dims[1]) {
        double mean, variance, samples = count(xd) / xd->dims[1];
        moments(xd, x, c, &mean, &variance);
        IN_CHANNEL(xd) put(yd->type, y, i, (get(xd->type, x, i) - mean) / sqrt(variance + epsilon) * get(SINGLE, scale, c) + get(SINGLE, bias, c));
        if (saved_mean) put(SINGLE, saved_mean, c, mean), put(SINGLE, saved_inverse, c, 1 / sqrt(variance + epsilon));
        if (!running_mean) continue;
        put(SINGLE, running_mean, c, (1 - momentum) * get(SINGLE, running_mean, c) + momentum * mean);
        put(SINGLE, running_variance, c, (1 - momentum) * get(SINGLE, running_variance, c) + momentum * variance * samples / (samples - 1));
    }
    return 0;
}

miopenStatus_t miopenBatchNormalizationBackward(miopenHandle_t handle, miopenBatchNormMode_t mode, const void *alpha, const void *beta, const void *alpha2,
                                                const void *beta2, D xd, const void *x, D dyd, const void *dy, D dxd, void *dx, D pd, const void *scale,
                                                void *dscale, void *dbias, double epsilon, const void *saved_mean, const void *saved_inverse) {
    WORK(handle);
    REQUIRE(UNSCALED(alpha, beta) && UNSCALED(alpha2, beta2), miopenStatusUnknownError);
    REQUIRE(mode == miopenBNSpatial && IMAGE(xd, x) && IMAGE(dyd, dy) && IMAGE(dxd, dx) && PARAMETER(scale) && PARAMETER(dscale) && PARAMETER(dbias), BAD);
    FOR(c, xd->dims[1]) {
        double mean, variance, samples = count(xd) / xd->dims[1], plain = 0, weighted = 0;
        moments(xd, x, c, &mean, &variance);
        double inverse = saved_inverse ? get(SINGLE, saved_inverse, c) : 1 / sqrt(variance + epsilon);
        if (saved_mean) mean = get(SINGLE, saved_mean, c);
#define STANDARD ((get(xd->type, x, i) - mean) * inverse)
        IN_CHANNEL(xd) plain += get(xd->type, dy, i), weighted += get(xd->type, dy, i) * STANDARD;
        IN_CHANNEL(xd) put(xd->type, dx, i, get(SINGLE, scale, c) * inverse * (get(xd->type, dy, i) - (plain + STANDARD * weighted) / samples));
        put(SINGLE, dscale, c, weighted), put(SINGLE, dbias, c, plain);
    }
    return 0;
}

/* Visits, as i, the channels of one position. */
#define IN_ROW(t) for (long area = (t)->strides[1], c = 0, i; i = (row / area * (t)->dims[1] + c) * area + row % area, c < (t)->dims[1]; c++)
#define KNOWN_SOFTMAX (mode == MIOPEN_SOFTMAX_MODE_CHANNEL && (algorithm == MIOPEN_SOFTMAX_LOG || algorithm == MIOPEN_SOFTMAX_ACCURATE))

miopenStatus_t miopenSoftmaxForward_V2(miopenHandle_t handle, const void *alpha, D xd, const void *x, const void *beta, D yd, void *y,
                                       miopenSoftmaxAlgorithm_t algorithm, miopenSoftmaxMode_t mode) {
    WORK(handle);
    REQUIRE(UNSCALED(alpha, beta) && IMAGE(xd, x) && IMAGE(yd, y) && KNOWN_SOFTMAX, BAD);
    FOR(row, count(xd) / xd->dims[1]) {
        double peak = -INFINITY, sum = 0;
        IN_ROW(xd) peak = fmax(peak, get(xd->type, x, i));
        IN_ROW(xd) sum += exp(get(xd->type, x, i) - peak);
        IN_ROW(xd) put(xd->type, y, i, algorithm == MIOPEN_SOFTMAX_LOG ? get(xd->type, x, i) - peak - log(sum) : exp(get(xd->type, x, i) - peak) / sum);
    }
    return 0;
}

miopenStatus_t miopenSoftmaxBackward_V2(miopenHandle_t handle, const void *alpha, D yd, const void *y, D dyd, const void *dy, const void *beta, D dxd, void *dx,
                                        miopenSoftmaxAlgorithm_t algorithm, miopenSoftmaxMode_t mode) {
    WORK(handle);
    REQUIRE(UNSCALED(alpha, beta) && IMAGE(yd, y) && IMAGE(dyd, dy) && IMAGE(dxd, dx) && KNOWN_SOFTMAX, BAD);
    enum element e = yd->type;
    FOR(row, count(yd) / yd->dims[1]) {
        double sum = 0;
        IN_ROW(yd) sum += get(e, dy, i) * (algorithm == MIOPEN_SOFTMAX_LOG ? 1 : get(e, y, i));
        IN_ROW(yd) put(e, dx, i, algorithm == MIOPEN_SOFTMAX_LOG ? get(e, dy, i) - exp(get(e, y, i)) * sum : get(e, y, i) * (get(e, dy, i) - sum));
    }
    return 0;
}

miopenStatus_t miopenSet2dPoolingDescriptor(miopenPoolingDescriptor_t p, miopenPoolingMode_t mode, int h, int w, int pad_h, int pad_w, int stride_h, int stride_w) {
    ENTER();
    *p = (struct miopenPoolingDescriptor){mode, {h, w}, {pad_h, pad_w}, {stride_h, stride_w}, 1};
    return 0;
}

miopenStatus_t miopenSetPoolingIndexType(miopenPoolingDescriptor_t p, miopenIndexType_t type) { ENTER(); p->index_bytes = 1 << type; return 0; }

miopenStatus_t miopenSetPoolingWorkSpaceIndexMode(miopenPoolingDescriptor_t p, miopenPoolingWorkspaceIndexMode_t mode) {
    ENTER();
    REQUIRE(mode == miopenPoolingWorkspaceIndexMask, miopenStatusNotImplemented);
    return 0;
}

/* Lists the input elements of output i by their place in the window, -1 for padding, and returns an average's divisor. */
static int window_of(miopenPoolingDescriptor_t p, Tensor *x, Tensor *y, long i, long *elements) {
    int inside = 0;
    FOR(tap, p->window[0] * p->window[1]) {
        long row = i / y->dims[3] % y->dims[2] * p->stride[0] - p->pad[0] + tap / p->window[1], column = i % y->dims[3] * p->stride[1] - p->pad[1] + tap % p->window[1];
        bool within = row >= 0 && row < x->dims[2] && column >= 0 && column < x->dims[3];
        elements[tap] = within ? i / y->strides[1] * x->strides[1] + row * x->dims[3] + column : -1;
        inside += within;
    }
    return p->mode == miopenPoolingAverage ? inside : p->window[0] * p->window[1];
}

miopenStatus_t miopenPoolingForward(miopenHandle_t handle, miopenPoolingDescriptor_t p, const void *alpha, D xd, const void *x, const void *beta, D yd, void *y,
                                    bool for_backward, void *workspace, size_t bytes) {
    WORK(handle);
    REQUIRE(UNSCALED(alpha, beta), miopenStatusUnknownError);
    REQUIRE(IMAGE(xd, x) && IMAGE(yd, y) && p->mode != miopenPoolingMax, BAD);
    long taps = p->window[0] * p->window[1], elements[taps];
    FOR(i, count(yd)) {
        double divisor = window_of(p, xd, yd, i, elements), sum = 0;
        FOR(tap, taps) if (elements[tap] >= 0) sum += get(xd->type, x, elements[tap]);
        put(yd->type, y, i, sum / divisor);
    }
    return 0;
}

miopenStatus_t miopenPoolingBackward(miopenHandle_t handle, miopenPoolingDescriptor_t p, const void *alpha, D yd, const void *y, D dyd, const void *dy,
                                     D xd, const void *x, const void *beta, D dxd, void *dx, void *indices) {
    WORK(handle);
    long taps = p->window[0] * p->window[1], elements[taps];
    REQUIRE(UNSCALED(alpha, beta), miopenStatusUnknownError);
    REQUIRE(IMAGE(yd, y) && IMAGE(dyd, dy) && IMAGE(xd, x) && IMAGE(dxd, dx), BAD);
    REQUIRE(p->mode != miopenPoolingMax || (standin_owns(indices, count(yd) * p->index_bytes) && ldexp(1, 8 * p->index_bytes) - 1 > taps), BAD);
    double *sums = calloc(count(dxd), sizeof *sums);
    FOR(i, count(dyd)) {
        double divisor = window_of(p, dxd, dyd, i, elements);
        long index = 0;
        if (p->mode == miopenPoolingMax) memcpy(&index, (char *)indices + i * p->index_bytes, p->index_bytes), divisor = 1;
        FOR(tap, taps) if (elements[tap] >= 0 && (p->mode != miopenPoolingMax || tap == index)) sums[elements[tap]] += get(dyd->type, dy, i) / divisor;
    }
    FOR(i, count(dxd)) put(dxd->type, dx, i, sums[i]);
    free(sums);
    return 0;
}

miopenStatus_t miopenSetLRNDescriptor(miopenLRNDescriptor_t d, miopenLRNMode_t mode, unsigned size, double alpha, double beta, double k) {
    ENTER();
    REQUIRE(mode == miopenLRNCrossChannel, miopenStatusNotImplemented);
    *d = (struct miopenLRNDescriptor){size, alpha, beta, k};
    return 0;
}

miopenStatus_t miopenLRNForward(miopenHandle_t handle, miopenLRNDescriptor_t d, const void *alpha, D xd, const void *x, const void *beta, D yd, void *y,
                                bool for_backward, void *workspace) {
    WORK(handle);
    REQUIRE(IMAGE(xd, x) && IMAGE(yd, y) && !for_backward, BAD);
    FOR(row, count(xd) / xd->dims[1]) IN_ROW(xd) {
        double sum = 0;
        for (long near = c - (d->size - 1) / 2; near <= c + d->size / 2; near++)
            if (near >= 0 && near < xd->dims[1]) sum += pow(get(xd->type, x, i + (near - c) * area), 2);
        put(yd->type, y, i, get(xd->type, x, i) * pow(d->k + d->alpha / d->size * sum, -d->beta));
    }
    return 0;
}
