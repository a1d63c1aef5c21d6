/* A MIOpen client in the manner of a tensor library: every call makes its
 * descriptors, asks for a workspace, runs Find and convolves. It needs no ROCm:
 *
 *   make libraries
 *   cc examples/miopen/conv.c -Idist/include -Ldist/lib -Ldist/lib/hip -lMIOpen -lamdhip64 -o dist/conv
 *   LD_LIBRARY_PATH=dist/lib:dist/lib/hip dist/conv
 */
#include <hip/hip_runtime_api.h>
#include <miopen/miopen.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    miopenDataType_t type;
    size_t dims[4];
    void *data; /* on the device */
} Tensor;

/* Each pair is a height and a width. */
typedef struct {
    int pad[2], stride[2], dilation[2];
} Window;

static miopenHandle_t handle;

/* Keeps the first failure, and skips the calls after it. */
#define TRY(call) (status = status ? status : (call))

static miopenStatus_t describe(miopenTensorDescriptor_t *desc, const Tensor *t) {
    miopenStatus_t status = miopenCreateTensorDescriptor(desc);
    /* The V2 call takes size_t, so that a huge dimension is refused and not cut short. */
    return TRY(miopenSetTensorDescriptorV2(*desc, t->type, 4, t->dims, NULL));
}

/* Computes out from in and w: the convolution, or its adjoint, which is the transposed convolution. */
static miopenStatus_t convolve(const Tensor *in, const Tensor *w, const Tensor *out, Window window, bool adjoint) {
    miopenStatus_t status = miopenStatusSuccess;
    miopenTensorDescriptor_t in_desc = NULL, w_desc = NULL, out_desc = NULL;
    miopenConvolutionDescriptor_t conv = NULL;
    TRY(describe(&in_desc, in));
    TRY(describe(&w_desc, w));
    TRY(describe(&out_desc, out));
    TRY(miopenCreateConvolutionDescriptor(&conv));
    TRY(miopenInitConvolutionNdDescriptor(conv, 2, window.pad, window.stride, window.dilation, miopenConvolution));

    size_t bytes = 0;
    void *workspace = NULL;
    TRY(adjoint ? miopenConvolutionBackwardDataGetWorkSpaceSize(handle, in_desc, w_desc, conv, out_desc, &bytes)
                : miopenConvolutionForwardGetWorkSpaceSize(handle, w_desc, in_desc, conv, out_desc, &bytes));
    /* With no workspace, Find still has an algorithm to give. */
    if (hipMalloc(&workspace, bytes) != hipSuccess) workspace = NULL, bytes = 0;

    /* Only the first Find of a problem searches. */
    miopenConvAlgoPerf_t best = {0};
    int found = 0;
    TRY((adjoint ? miopenFindConvolutionBackwardDataAlgorithm : miopenFindConvolutionForwardAlgorithm)(
        handle, in_desc, in->data, w_desc, w->data, conv, out_desc, out->data, 1, &found, &best, workspace, bytes, false));
    TRY(found ? miopenStatusSuccess : miopenStatusUnknownError);

    /* The scalars are doubles for double tensors, and floats for all others. */
    static const float floats[] = {1, 0};
    static const double doubles[] = {1, 0};
    const void *alpha = w->type == miopenDouble ? (const void *)&doubles[0] : &floats[0];
    const void *beta = w->type == miopenDouble ? (const void *)&doubles[1] : &floats[1];
    TRY(adjoint ? miopenConvolutionBackwardData(handle, alpha, in_desc, in->data, w_desc, w->data, conv, best.bwd_data_algo, beta, out_desc,
                                                out->data, workspace, bytes)
                : miopenConvolutionForward(handle, alpha, in_desc, in->data, w_desc, w->data, conv, best.fwd_algo, beta, out_desc, out->data,
                                           workspace, bytes));

    hipFree(workspace); /* which waits for the work that uses it */
    if (conv) miopenDestroyConvolutionDescriptor(conv);
    if (in_desc) miopenDestroyTensorDescriptor(in_desc);
    if (w_desc) miopenDestroyTensorDescriptor(w_desc);
    if (out_desc) miopenDestroyTensorDescriptor(out_desc);
    return status;
}

static Tensor on_device(miopenDataType_t type, size_t height, size_t width, const void *values, size_t bytes) {
    Tensor t = {type, {1, 1, height, width}, NULL};
    if (hipMalloc(&t.data, bytes) || hipMemcpy(t.data, values, bytes, hipMemcpyHostToDevice)) {
        fprintf(stderr, "no device memory: %s\n", hipGetErrorString(hipGetLastError()));
        exit(1);
    }
    return t;
}

#define TENSOR(type, c_type, height, width, ...) on_device(type, height, width, (c_type[]){__VA_ARGS__}, sizeof((c_type[]){__VA_ARGS__}))

/* Convolves into a new tensor, and prints it or the failure. */
static void show(const char *name, Tensor in, Tensor w, size_t height, size_t width, Window window, bool adjoint) {
    union {
        double wide[16];
        float narrow[16];
        uint16_t brain[16];
    } host = {{0}};
    Tensor out = on_device(in.type, height, width, &host, sizeof host);
    miopenStatus_t status = convolve(&in, &w, &out, window, adjoint);
    hipMemcpy(&host, out.data, sizeof host, hipMemcpyDeviceToHost);
    hipFree(out.data);
    printf("%s:", name);
    for (size_t i = 0; !status && i < height * width; i++) {
        union { uint32_t bits; float value; } widened = {(uint32_t)host.brain[i] << 16};
        printf(" %g", in.type == miopenDouble ? host.wide[i] : in.type == miopenFloat ? host.narrow[i] : widened.value);
    }
    printf("%s%s\n", status ? " " : "", status ? miopenGetErrorString(status) : "");
}

/* A transposed convolution along a line is the adjoint with a height of 1. The
 * line lies along the width, and so must its parameters; output padding only lengthens the output. */
static void show_transposed(const char *name, Tensor x, Tensor w, int stride, int pad, int dilation, int output_pad) {
    size_t length = (x.dims[3] - 1) * stride - 2 * pad + dilation * (w.dims[3] - 1) + 1 + output_pad;
    show(name, x, w, 1, length, (Window){{0, pad}, {1, stride}, {1, dilation}}, true);
}

/* An argument repeats the first convolution so many times. */
int main(int argc, char **argv) {
    miopenStatus_t status = miopenCreate(&handle);
    if (status) {
        fprintf(stderr, "miopenCreate: %s\n", miopenGetErrorString(status));
        return 1;
    }
    const Window plain = {{0, 0}, {1, 1}, {1, 1}};
    Tensor image = TENSOR(miopenFloat, float, 3, 3, 1, 2, 3, 4, 5, 6, 7, 8, 9), filter = TENSOR(miopenFloat, float, 2, 2, 1, 0, 0, 10);
    for (int i = 0; i < (argc > 1 ? atoi(argv[1]) : 1); i++) show("2-D", image, filter, 2, 2, plain, false);
    show("bf16", TENSOR(miopenBFloat16, uint16_t, 1, 1, 0x3f80), TENSOR(miopenBFloat16, uint16_t, 1, 1, 0x4000), 1, 1, plain, false);
    show("f64", TENSOR(miopenDouble, double, 1, 3, 1, 2, 3), TENSOR(miopenDouble, double, 1, 2, 1, 10), 1, 2, plain, false);

    Tensor line = TENSOR(miopenFloat, float, 1, 3, 1, 2, 3), taps = TENSOR(miopenFloat, float, 1, 2, 1, 10);
    show_transposed("transposed, stride 2", line, taps, 2, 0, 1, 0);
    show_transposed("and padding 1", line, taps, 2, 1, 1, 0);
    show_transposed("and output padding 1", line, taps, 2, 0, 1, 1);
    show_transposed("transposed, dilation 2", line, taps, 1, 0, 2, 0);

    Tensor integers = TENSOR(miopenInt32, int32_t, 1, 1, 1), huge = line;
    huge.dims[0] = ((size_t)1 << 32) + 1;
    show("integers", integers, integers, 1, 1, plain, false);
    show("a batch of 2^32+1", huge, taps, 1, 2, plain, false);
    show("the wrong output size", image, filter, 3, 2, plain, false);
    return miopenDestroy(handle);
}
