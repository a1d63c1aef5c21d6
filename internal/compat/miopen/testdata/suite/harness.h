/* What the test programs share. They reach the device only through HIP, so the
 * same programs run on the CPU and on a GPU. Expected values come from plain
 * loops in double, and gradients from central differences of those loops. */
#ifndef HARNESS_H
#define HARNESS_H

#include <hip/hip_runtime_api.h>
#include <math.h>
#include <miopen/miopen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern miopenHandle_t handle;
extern float one, zero;

void add_test(const char *name, void (*run)(void));
#define TEST(name)                                                                      \
    static void name(void);                                                             \
    __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); } \
    static void name(void)

/* Reports a failure and leaves the test. */
void fail(const char *file, int line, const char *format, ...) __attribute__((noreturn, format(printf, 3, 4)));
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, "%s", #condition))
#define RETURNS(want, call)                                                                   \
    do {                                                                                      \
        int got_ = (call);                                                                    \
        if (got_ != (want)) fail(__FILE__, __LINE__, "status %d, not %d: %s", got_, want, #call); \
    } while (0)
#define OK(call) RETURNS(0, call)
#define BAD(call) RETURNS(miopenStatusBadParm, call)

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define FOR(i, n) for (int i = 0; i < (int)(n); i++)

typedef struct {
    miopenTensorDescriptor_t d;
    void *p;   /* on the device, with guard bytes after it */
    double *v; /* the values in row-major order, whatever the layout */
    miopenDataType_t type;
    int rank, count, dims[5], strides[5];
    size_t bytes;
} Tensor;

/* A tensor's descriptor and data, as most functions take them. */
#define DP(t) (t)->d, (t)->p

enum layout { PACKED, CHANNELS_LAST, GAPS };
#define DIMS(...) COUNT(((int[]){__VA_ARGS__})), (int[]){__VA_ARGS__}

/* Random multiples of 1/16 in [-1, 1], which every floating-point type holds. */
Tensor *tensor(miopenDataType_t type, enum layout layout, int rank, const int *dims);
#define F32(...) tensor(miopenFloat, PACKED, DIMS(__VA_ARGS__))
Tensor *like(const Tensor *model);
/* These change the values and upload them. */
Tensor *filled(Tensor *t, double value);
Tensor *holding(Tensor *t, const double *values);
Tensor *positive(Tensor *t);
#define BLANK(model) filled(like(model), NAN)
#define VALUES(...) ((double[]){__VA_ARGS__})

/* The device's values, after checking that nothing around them was written. */
double *download(const Tensor *t);
double *doubles(int count);
void *space(size_t bytes);

void expect(const char *file, int line, const char *name, const Tensor *t, const double *want, double tolerance);
/* Errors count against the largest value wanted; the tolerance is the type's rounding, with room for short sums. */
#define EXPECT(t, want) expect(__FILE__, __LINE__, #t, t, want, 0)
#define EXPECT_WITHIN(t, want, tolerance) expect(__FILE__, __LINE__, #t, t, want, tolerance)
#define UNTOUCHED(t) EXPECT_WITHIN(t, (t)->v, 1e-300)

/* alpha·result + beta·(t's values on the host). */
double *blended(const double *result, double alpha, double beta, const Tensor *t);
double dot(const double *values, const Tensor *t);

/* The slope of an expression in each of a tensor's values. */
#define GRADIENT(t, loss)                           \
    ({                                              \
        double *slope_ = doubles((t)->count);       \
        FOR(i_, (t)->count) {                       \
            double kept_ = (t)->v[i_], step_ = 1e-6; \
            (t)->v[i_] = kept_ + step_;             \
            double above_ = (loss);                 \
            (t)->v[i_] = kept_ - step_;             \
            slope_[i_] = (above_ - (loss)) / (2 * step_); \
            (t)->v[i_] = kept_;                     \
        }                                           \
        slope_;                                     \
    })

/* References that several programs use. */
typedef struct {
    int axes, pad[3], stride[3], dilation[3], output_pad[3], groups;
    bool transposed;
} Geometry;
extern const Geometry same_3x3;
miopenConvolutionDescriptor_t describe(const Geometry *g);
enum pass { FORWARD, DATA, WEIGHTS };
double *convolve(const Geometry *g, enum pass pass, const Tensor *x, const Tensor *w, const Tensor *y);

double activate(miopenActivationMode_t mode, double a, double b, double c, double x);
miopenActivationDescriptor_t activation(miopenActivationMode_t mode, double a, double b, double c);
double *leaky(double *values, int count, double slope);
double *plus_bias(double *values, const Tensor *shape, const Tensor *bias);

typedef struct { double *y, *mean, *variance, *inv_std; } Normalised;
/* Uses the batch's statistics if mean is null. */
Normalised batch_norm(miopenBatchNormMode_t mode, const Tensor *shape, const double *x, const Tensor *scale, const Tensor *bias,
                      const Tensor *mean, const Tensor *variance, double epsilon);
double *softmax(const Tensor *x, miopenSoftmaxMode_t mode, bool logarithm);

#endif
