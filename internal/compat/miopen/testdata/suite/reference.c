#include "harness.h"

const Geometry same_3x3 = {2, {1, 1}, {1, 1}, {1, 1}, {0}, 1, false};

miopenConvolutionDescriptor_t describe(const Geometry *g) {
    miopenConvolutionDescriptor_t d;
    OK(miopenCreateConvolutionDescriptor(&d));
    OK(miopenInitConvolutionNdDescriptor(d, g->axes, g->pad, g->stride, g->dilation, g->transposed ? miopenTranspose : miopenConvolution));
    OK(miopenSetConvolutionGroupCount(d, g->groups));
    OK(miopenSetTransposeConvNdOutputPadding(d, g->axes, g->output_pad));
    return d;
}

/* Visits every product once. The window slides over `image`, and each of its places is an element of `places`. */
double *convolve(const Geometry *g, enum pass pass, const Tensor *x, const Tensor *w, const Tensor *y) {
    const Tensor *image = g->transposed ? y : x, *places = g->transposed ? x : y;
    double *result = doubles((pass == FORWARD ? y : pass == DATA ? x : w)->count);
    int filters = w->dims[0], channels = w->dims[1], taps = w->count / filters / channels;
    int area = image->count / image->dims[0] / image->dims[1], positions = places->count / places->dims[0] / filters;
    FOR(n, x->dims[0]) FOR(k, filters) FOR(c, channels) FOR(position, positions) FOR(tap, taps) {
        int at = 0, scale = 1, p = position, r = tap;
        bool inside = true;
        for (int axis = g->axes - 1; axis >= 0; axis--) {
            int i = p % places->dims[2 + axis] * g->stride[axis] + r % w->dims[2 + axis] * g->dilation[axis] - g->pad[axis];
            inside &= i >= 0 && i < image->dims[2 + axis];
            at += i * scale, scale *= image->dims[2 + axis], p /= places->dims[2 + axis], r /= w->dims[2 + axis];
        }
        if (!inside) continue;
        int in_image = (n * image->dims[1] + k / (filters / g->groups) * channels + c) * area + at;
        int in_places = (n * filters + k) * positions + position, wi = (k * channels + c) * taps + tap;
        int xi = g->transposed ? in_places : in_image, yi = g->transposed ? in_image : in_places;
        if (pass == FORWARD) result[yi] += x->v[xi] * w->v[wi];
        if (pass == DATA) result[xi] += y->v[yi] * w->v[wi];
        if (pass == WEIGHTS) result[wi] += x->v[xi] * y->v[yi];
    }
    return result;
}

double activate(miopenActivationMode_t mode, double a, double b, double c, double x) {
    switch (mode) {
    case miopenActivationLOGISTIC: return 1 / (1 + exp(-x));
    case miopenActivationTANH: return b * tanh(a * x);
    case miopenActivationRELU: return fmax(x, 0);
    case miopenActivationSOFTRELU: return log1p(exp(x));
    case miopenActivationABS: return fabs(x);
    case miopenActivationPOWER: return a + b * x > 0 ? pow(a + b * x, c) : 0;
    case miopenActivationCLIPPEDRELU: return fmin(a, fmax(x, 0));
    case miopenActivationLEAKYRELU: return x > 0 ? x : a * x;
    case miopenActivationELU: return x > 0 ? x : a * expm1(x);
    case miopenActivationCLAMP: return fmax(a, fmin(b, x));
    default: return x;
    }
}

miopenActivationDescriptor_t activation(miopenActivationMode_t mode, double a, double b, double c) {
    miopenActivationDescriptor_t d;
    OK(miopenCreateActivationDescriptor(&d));
    OK(miopenSetActivationDescriptor(d, mode, a, b, c));
    return d;
}

double *leaky(double *values, int count, double slope) {
    FOR(i, count) values[i] = activate(miopenActivationLEAKYRELU, slope, 0, 0, values[i]);
    return values;
}

double *plus_bias(double *values, const Tensor *shape, const Tensor *bias) {
    FOR(i, shape->count) values[i] += bias->v[i / (shape->count / shape->dims[0] / shape->dims[1]) % shape->dims[1]];
    return values;
}

Normalised batch_norm(miopenBatchNormMode_t mode, const Tensor *shape, const double *x, const Tensor *scale, const Tensor *bias,
                      const Tensor *mean, const Tensor *variance, double epsilon) {
    int statistics = scale->count, samples = shape->count / statistics;
    int run = mode == miopenBNSpatial ? shape->count / shape->dims[0] / shape->dims[1] : 1;
    Normalised n = {doubles(shape->count), doubles(statistics), doubles(statistics), doubles(statistics)};
    FOR(i, shape->count) n.mean[i / run % statistics] += x[i] / samples;
    FOR(i, shape->count) n.variance[i / run % statistics] += pow(x[i] - n.mean[i / run % statistics], 2) / samples;
    if (mean) n.mean = mean->v, n.variance = variance->v;
    FOR(s, statistics) n.inv_std[s] = 1 / sqrt(n.variance[s] + epsilon);
    FOR(i, shape->count) {
        int s = i / run % statistics;
        n.y[i] = (x[i] - n.mean[s]) * n.inv_std[s] * scale->v[s] + bias->v[s];
    }
    return n;
}

double *softmax(const Tensor *x, miopenSoftmaxMode_t mode, bool logarithm) {
    int sample = x->count / x->dims[0], rows = mode == MIOPEN_SOFTMAX_MODE_CHANNEL ? sample / x->dims[1] : 1;
    double *y = doubles(x->count), *sums = doubles(x->dims[0] * rows);
    FOR(i, x->count) sums[i / sample * rows + i % rows] += exp(x->v[i]);
    FOR(i, x->count) y[i] = x->v[i] - log(sums[i / sample * rows + i % rows]);
    if (!logarithm) FOR(i, x->count) y[i] = exp(y[i]);
    free(sums);
    return y;
}
