/* One problem in each library's terms. Like real clients, these make their descriptors anew for each call. */
#include "host.h"

const char *library_folder;
static atomic_int loads;

void load(struct library *l) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", library_folder, l->soname);
    if (!(l->loaded = dlopen(path, RTLD_NOW))) FAIL("%s", dlerror());
    loads++;
}

void unload(struct library *l) { OK(dlclose(l->loaded)); }

/* Each call site looks its function up again after a load. Arguments of 64 bits must be typed so. */
#define CALL(name, ...)                                                                                 \
    ({                                                                                                  \
        static _Thread_local int (*function)(), found_at;                                               \
        if (found_at != loads) CHECK(function = dlsym(l->loaded, #name)), found_at = loads;             \
        function(__VA_ARGS__);                                                                          \
    })
/* Keeps the first failure, and skips the calls after it. */
#define TRY(...) (status = status ? status : CALL(__VA_ARGS__))

static const float one = 1, zero = 0;
static const size_t no_bytes = 0;

struct descriptors {
    void *x, *w, *y, *operation;
};

enum { spatial_norm = 1 }; /* in both MIOpen and cuDNN */

static int miopen_create(struct library *l, void **handle, void *stream) { return CALL(miopenCreateWithStream, handle, stream); }
static int miopen_destroy(struct library *l, void *handle) { return CALL(miopenDestroy, handle); }

static int miopen_tensor(struct library *l, int status, void **desc, bool half, int n, int c, int h, int w) {
    enum { miopenHalf, miopenFloat };
    TRY(miopenCreateTensorDescriptor, desc);
    return TRY(miopenSet4dTensorDescriptor, *desc, half ? miopenHalf : miopenFloat, n, c, h, w);
}

static int miopen_describe(struct library *l, struct descriptors *d, struct problem p) {
    int status = miopen_tensor(l, 0, &d->x, p.half, p.n, p.c, p.h, p.w);
    status = miopen_tensor(l, status, &d->w, p.half, p.k, p.c, p.r, p.s);
    status = miopen_tensor(l, status, &d->y, p.half, p.n, p.k, p.h - p.r + 1, p.w - p.s + 1);
    TRY(miopenCreateConvolutionDescriptor, &d->operation);
    return TRY(miopenInitConvolutionDescriptor, d->operation, 0, 0, 0, 1, 1, 1, 1);
}

static int miopen_forget(struct library *l, int status, struct descriptors d) {
    void *tensors[] = {d.x, d.w, d.y};
    for (int i = 0; i < COUNT(tensors); i++)
        if (tensors[i]) TRY(miopenDestroyTensorDescriptor, tensors[i]);
    return d.operation ? TRY(miopenDestroyConvolutionDescriptor, d.operation) : status;
}

static int miopen_convolve(struct library *l, void *handle, void *stream, struct problem p, struct buffers b) {
    struct descriptors d = {0};
    struct { int algorithm; float time; size_t workspace; } best = {0};
    int found, status = miopen_describe(l, &d, p);
    if (p.search) TRY(miopenFindConvolutionForwardAlgorithm, handle, d.x, b.x, d.w, b.w, d.operation, d.y, b.y, 1, &found, &best, NULL, no_bytes, 0);
    TRY(miopenConvolutionForward, handle, &one, d.x, b.x, d.w, b.w, d.operation, best.algorithm, &zero, d.y, b.y, NULL, no_bytes);
    return miopen_forget(l, status, d);
}

/* w is both the scale and the bias. */
static int miopen_normalise(struct library *l, void *handle, struct problem p, struct buffers b) {
    struct descriptors d = {0};
    int status = miopen_tensor(l, miopen_tensor(l, 0, &d.x, false, p.n, p.c, p.h, p.w), &d.w, false, 1, p.c, 1, 1);
    TRY(miopenBatchNormalizationForwardTraining, handle, spatial_norm, &one, &zero, d.x, b.x, d.x, b.y, d.w, b.w, b.w, 0.1, NULL, NULL, 1e-5, NULL, NULL);
    return miopen_forget(l, status, d);
}

static int miopen_search_alone(struct library *l, void *handle, struct problem p) {
    struct descriptors d = {0};
    int status = miopen_describe(l, &d, p);
    void *problem, *solution, *tensors[] = {d.x, d.w, d.y};
    size_t found;
    TRY(miopenCreateConvProblem, &problem, d.operation, 0);
    for (int i = 0; i < COUNT(tensors); i++) TRY(miopenSetProblemTensorDescriptor, problem, 1 + i, tensors[i]);
    TRY(miopenFindSolutions, handle, problem, NULL, &solution, &found, (size_t)1);
    TRY(miopenDestroySolution, solution);
    TRY(miopenDestroyProblem, problem);
    return miopen_forget(l, status, d);
}

struct library miopen = {"miopen", "libMIOpen.so.1", 1, 4, miopen_create, miopen_destroy, miopen_convolve, miopen_normalise, miopen_search_alone};

enum { CUDNN_DATA_FLOAT = 0, CUDNN_DATA_HALF = 2, CUDNN_TENSOR_NCHW = 0, CUDNN_CROSS_CORRELATION = 1 };

struct cudnn_performance {
    int algorithm, rest[11];
} __attribute__((aligned(8)));

static int cudnn_create(struct library *l, void **handle, void *stream) {
    int status = CALL(cudnnCreate, handle);
    return TRY(cudnnSetStream, *handle, stream);
}

static int cudnn_destroy(struct library *l, void *handle) { return CALL(cudnnDestroy, handle); }

static int cudnn_tensor(struct library *l, int status, void **desc, bool half, int n, int c, int h, int w) {
    TRY(cudnnCreateTensorDescriptor, desc);
    return TRY(cudnnSetTensor4dDescriptor, *desc, CUDNN_TENSOR_NCHW, half ? CUDNN_DATA_HALF : CUDNN_DATA_FLOAT, n, c, h, w);
}

static int cudnn_describe(struct library *l, struct descriptors *d, struct problem p) {
    int status = cudnn_tensor(l, 0, &d->x, p.half, p.n, p.c, p.h, p.w);
    status = cudnn_tensor(l, status, &d->y, p.half, p.n, p.k, p.h - p.r + 1, p.w - p.s + 1);
    TRY(cudnnCreateFilterDescriptor, &d->w);
    TRY(cudnnSetFilter4dDescriptor, d->w, p.half ? CUDNN_DATA_HALF : CUDNN_DATA_FLOAT, CUDNN_TENSOR_NCHW, p.k, p.c, p.r, p.s);
    TRY(cudnnCreateConvolutionDescriptor, &d->operation);
    return TRY(cudnnSetConvolution2dDescriptor, d->operation, 0, 0, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);
}

static int cudnn_forget(struct library *l, int status, struct descriptors d) {
    TRY(cudnnDestroyTensorDescriptor, d.x);
    TRY(cudnnDestroyTensorDescriptor, d.y);
    if (d.w) TRY(cudnnDestroyFilterDescriptor, d.w);
    return d.operation ? TRY(cudnnDestroyConvolutionDescriptor, d.operation) : status;
}

static int cudnn_convolve(struct library *l, void *handle, void *stream, struct problem p, struct buffers b) {
    struct descriptors d = {0};
    struct cudnn_performance best = {0};
    int found, status = cudnn_describe(l, &d, p);
    if (p.search) TRY(cudnnFindConvolutionForwardAlgorithmEx, handle, d.x, b.x, d.w, b.w, d.operation, d.y, b.y, 1, &found, &best, NULL, no_bytes);
    TRY(cudnnConvolutionForward, handle, &one, d.x, b.x, d.w, b.w, d.operation, best.algorithm, NULL, no_bytes, &zero, d.y, b.y);
    return cudnn_forget(l, status, d);
}

static int cudnn_normalise(struct library *l, void *handle, struct problem p, struct buffers b) {
    struct descriptors d = {0};
    int status = cudnn_tensor(l, cudnn_tensor(l, 0, &d.x, false, p.n, p.c, p.h, p.w), &d.y, false, 1, p.c, 1, 1);
    TRY(cudnnBatchNormalizationForwardTraining, handle, spatial_norm, &one, &zero, d.x, b.x, d.x, b.y, d.y, b.w, b.w, 0.1, NULL, NULL, 1e-5, NULL, NULL);
    return cudnn_forget(l, status, d);
}

static int cudnn_search_alone(struct library *l, void *handle, struct problem p) {
    struct descriptors d = {0};
    struct cudnn_performance best;
    int found, status = cudnn_describe(l, &d, p);
    TRY(cudnnFindConvolutionForwardAlgorithm, handle, d.x, d.w, d.operation, d.y, 1, &found, &best);
    return cudnn_forget(l, status, d);
}

struct library cudnn = {"cudnn", "libcudnn.so.9", 1001, 4004, cudnn_create, cudnn_destroy, cudnn_convolve, cudnn_normalise, cudnn_search_alone};

static int cublaslt_create(struct library *l, void **handle, void *stream) { return CALL(cublasLtCreate, handle); }
static int cublaslt_destroy(struct library *l, void *handle) { return CALL(cublasLtDestroy, handle); }

static int cublaslt_matrix(struct library *l, int status, void **layout, bool half, int64_t rows, int64_t columns) {
    enum { CUDA_R_32F = 0, CUDA_R_16F = 2 };
    return TRY(cublasLtMatrixLayoutCreate, layout, half ? CUDA_R_16F : CUDA_R_32F, rows, columns, rows);
}

static int cublaslt_convolve(struct library *l, void *handle, void *stream, struct problem p, struct buffers b) {
    enum { CUBLAS_COMPUTE_32F = 68, CUDA_R_32F = 0 };
    struct descriptors d;
    int pixels = p.n * (p.h - p.r + 1) * (p.w - p.s + 1), depth = p.c * p.r * p.s;
    int status = CALL(cublasLtMatmulDescCreate, &d.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    status = cublaslt_matrix(l, status, &d.x, p.half, pixels, depth);
    status = cublaslt_matrix(l, status, &d.w, p.half, depth, p.k);
    status = cublaslt_matrix(l, status, &d.y, p.half, pixels, p.k);
    TRY(cublasLtMatmul, handle, d.operation, &one, b.x, d.x, b.w, d.w, &zero, b.y, d.y, b.y, d.y, NULL, NULL, no_bytes, stream);
    TRY(cublasLtMatrixLayoutDestroy, d.x);
    TRY(cublasLtMatrixLayoutDestroy, d.w);
    TRY(cublasLtMatrixLayoutDestroy, d.y);
    return TRY(cublasLtMatmulDescDestroy, d.operation);
}

struct library cublaslt = {"cublaslt", "libcublasLt.so.13", 1, 3, cublaslt_create, cublaslt_destroy, cublaslt_convolve};
