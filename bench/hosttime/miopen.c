/* Measures the host time that libMIOpen adds to a convolution. The problem is
 * so small that its kernel is nearly free, and the figures include it (on a
 * GPU, the driver's launch, which is also timed by itself). `make hosttime` builds and runs it. */
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <miopen/miopen.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define OK(call) ((call) ? (fprintf(stderr, "failed: %s\n", #call), exit(1)) : (void)0)

static miopenHandle_t handle;
static void *x, *w, *y;
static const float one = 1, zero = 0;

typedef struct {
    miopenTensorDescriptor_t x, w, y;
    miopenConvolutionDescriptor_t conv;
    miopenConvFwdAlgorithm_t algorithm;
} Problem;

static Problem kept;

static Problem found(void) {
    Problem p;
    miopenConvAlgoPerf_t best;
    size_t bytes;
    int count;
    OK(miopenCreateTensorDescriptor(&p.x) || miopenSet4dTensorDescriptor(p.x, miopenFloat, 1, 1, 1, 1));
    OK(miopenCreateTensorDescriptor(&p.w) || miopenSet4dTensorDescriptor(p.w, miopenFloat, 1, 1, 1, 1));
    OK(miopenCreateTensorDescriptor(&p.y) || miopenSet4dTensorDescriptor(p.y, miopenFloat, 1, 1, 1, 1));
    OK(miopenCreateConvolutionDescriptor(&p.conv) || miopenInitConvolutionDescriptor(p.conv, miopenConvolution, 0, 0, 1, 1, 1, 1));
    OK(miopenConvolutionForwardGetWorkSpaceSize(handle, p.w, p.x, p.conv, p.y, &bytes));
    OK(miopenFindConvolutionForwardAlgorithm(handle, p.x, x, p.w, w, p.conv, p.y, y, 1, &count, &best, NULL, 0, false));
    p.algorithm = best.fwd_algo;
    return p;
}

static void convolve(const Problem *p) { OK(miopenConvolutionForward(handle, &one, p->x, x, p->w, w, p->conv, p->algorithm, &zero, p->y, y, NULL, 0)); }

static void empty_call(void) { OK(miopenGetVersion(NULL, NULL, NULL)); }

static void cached(void) { convolve(&kept); }

static void whole_sequence(void) {
    Problem p = found();
    convolve(&p);
    OK(miopenDestroyTensorDescriptor(p.x) || miopenDestroyTensorDescriptor(p.w) || miopenDestroyTensorDescriptor(p.y));
    OK(miopenDestroyConvolutionDescriptor(p.conv));
}

static int (*launch_kernel)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
static void *empty_kernel;

static void bare_launch(void) { OK(launch_kernel(empty_kernel, 1, 1, 1, 32, 1, 1, 0, NULL, NULL, NULL)); }

/* If the library is on an NVIDIA GPU, makes its context current, as a CUDA program's would be, and loads a kernel that does nothing. */
static int load_empty_kernel(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), *context, *module;
    if (!driver) return 0;
    int (*retain)(void **, int) = dlsym(driver, "cuDevicePrimaryCtxRetain"), (*set_current)(void *) = dlsym(driver, "cuCtxSetCurrent");
    int (*load)(void **, const char *) = dlsym(driver, "cuModuleLoadData"), (*get)(void **, void *, const char *) = dlsym(driver, "cuModuleGetFunction");
    launch_kernel = dlsym(driver, "cuLaunchKernel");
    return !retain(&context, 0) && !set_current(context) &&
           !load(&module, ".version 7.0\n.target sm_52\n.address_size 64\n.visible .entry empty() { ret; }\n") && !get(&empty_kernel, module, "empty");
}

static int ascending(const void *a, const void *b) { return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b); }

/* Batches are short enough that a GPU's queue never fills. */
static void measure(const char *name, void (*work)(void)) {
    enum { batches = 201, calls = 200 };
    double microseconds[batches];
    for (int batch = 0; batch < batches; batch++) {
        struct timespec start, stop;
        OK(hipDeviceSynchronize());
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int i = 0; i < calls; i++) work();
        clock_gettime(CLOCK_MONOTONIC, &stop);
        microseconds[batch] = ((stop.tv_sec - start.tv_sec) * 1e6 + (stop.tv_nsec - start.tv_nsec) / 1e3) / calls;
    }
    qsort(microseconds, batches, sizeof(double), ascending);
    printf("%6.2f us  %s\n", microseconds[batches / 2], name);
}

int main(void) {
    char name[128];
    float result;
    OK(miopenCreate(&handle) || hipDeviceGetName(name, sizeof name, 0));
    OK(hipMalloc(&x, 4) || hipMalloc(&w, 4) || hipMalloc(&y, 4));
    OK(hipMemcpy(x, &(float){3}, 4, hipMemcpyHostToDevice) || hipMemcpy(w, &(float){2}, 4, hipMemcpyHostToDevice));
    kept = found();
    printf("Median host time on %s\n", name);
    measure("a call that does nothing", empty_call);
    measure("a cached convolution", cached);
    measure("create, Find, convolve and destroy (15 calls)", whole_sequence);
    if (load_empty_kernel()) {
        measure("the driver's launch of an empty kernel", bare_launch);
        measure("a cached convolution, with the context current", cached);
        measure("the 15 calls, with the context current", whole_sequence);
    }
    OK(hipMemcpy(&result, y, 4, hipMemcpyDeviceToHost) || result != 6);
    return 0;
}
