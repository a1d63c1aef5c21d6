#include "harness.h"

#include <setjmp.h>
#include <stdarg.h>

miopenHandle_t handle;
float one = 1, zero = 0;

static struct {
    const char *name;
    void (*run)(void);
} tests[128];
static int test_count;
static jmp_buf leave;

void add_test(const char *name, void (*run)(void)) {
    tests[test_count].name = name;
    tests[test_count++].run = run;
}

void fail(const char *file, int line, const char *format, ...) {
    va_list args;
    va_start(args, format);
    printf("    %s:%d: ", file, line);
    vprintf(format, args);
    printf("\n");
    va_end(args);
    longjmp(leave, 1);
}

enum { guard_bytes = 64, guard = 0xa5 };

static int element_size(miopenDataType_t type) {
    switch (type) {
    case miopenDouble: case miopenInt64: return 8;
    case miopenFloat: case miopenInt32: return 4;
    case miopenHalf: case miopenBFloat16: return 2;
    default: return 1;
    }
}

/* The small formats have `fraction` bits after an exponent with this bias. Stored values need no rounding. */
static double decode(unsigned bits, int width, int fraction, int bias) {
    unsigned exponent = (bits & ((1u << (width - 1)) - 1)) >> fraction, mantissa = bits & ((1u << fraction) - 1);
    if (width == 8 ? bits == 0x80 : exponent == 2u * bias + 1 && mantissa) return NAN;
    double magnitude = exponent ? ldexp(mantissa + (1 << fraction), exponent - bias - fraction) : ldexp(mantissa, 1 - bias - fraction);
    return bits >> (width - 1) ? -magnitude : magnitude;
}

static unsigned encode(double value, int width, int fraction, int bias) {
    if (isnan(value)) return width == 8 ? 0x80 : 0x7fff;
    if (value == 0) return 0;
    int exponent = fmax(ilogb(value), 1 - bias);
    return (value < 0) << (width - 1) | (((exponent + bias - 1) << fraction) + lrint(ldexp(fabs(value), fraction - exponent)));
}

static double load(miopenDataType_t type, const void *at) {
    switch (type) {
    case miopenDouble: return *(double *)at;
    case miopenFloat: return *(float *)at;
    case miopenInt64: return *(int64_t *)at;
    case miopenInt32: return *(int32_t *)at;
    case miopenInt8: return *(int8_t *)at;
    case miopenHalf: return decode(*(uint16_t *)at, 16, 10, 15);
    case miopenBFloat16: return decode(*(uint16_t *)at, 16, 7, 127);
    default: return decode(*(uint8_t *)at, 8, 3, 8);
    }
}

static void store(miopenDataType_t type, void *at, double value) {
    switch (type) {
    case miopenDouble: *(double *)at = value; break;
    case miopenFloat: *(float *)at = value; break;
    case miopenInt64: *(int64_t *)at = value; break;
    case miopenInt32: *(int32_t *)at = value; break;
    case miopenInt8: *(int8_t *)at = value; break;
    case miopenHalf: *(uint16_t *)at = encode(value, 16, 10, 15); break;
    case miopenBFloat16: *(uint16_t *)at = encode(value, 16, 7, 127); break;
    default: *(uint8_t *)at = encode(value, 8, 3, 8);
    }
}

static size_t byte_offset(const Tensor *t, int position) {
    size_t offset = 0;
    for (int axis = t->rank - 1; axis >= 0; position /= t->dims[axis--]) offset += (size_t)(position % t->dims[axis]) * t->strides[axis];
    return offset * element_size(t->type);
}

double *doubles(int count) { return calloc(count + 1, sizeof(double)); }

void *space(size_t bytes) {
    void *memory;
    OK(hipMalloc(&memory, bytes));
    OK(hipMemset(memory, 0xff, bytes));
    return memory;
}

Tensor *holding(Tensor *t, const double *values) {
    char *image = memset(malloc(t->bytes + guard_bytes), guard, t->bytes + guard_bytes);
    FOR(i, t->count) {
        store(t->type, image + byte_offset(t, i), values[i]);
        t->v[i] = load(t->type, image + byte_offset(t, i));
    }
    OK(hipMemcpy(t->p, image, t->bytes + guard_bytes, hipMemcpyHostToDevice));
    free(image);
    return t;
}

Tensor *filled(Tensor *t, double value) {
    FOR(i, t->count) t->v[i] = value;
    return holding(t, t->v);
}

Tensor *positive(Tensor *t) {
    FOR(i, t->count) t->v[i] = fabs(t->v[i]) + 0.25;
    return holding(t, t->v);
}

static unsigned random_state;

static Tensor *allocated(Tensor *t) {
    OK(miopenCreateTensorDescriptor(&t->d));
    OK(miopenSetTensorDescriptor(t->d, t->type, t->rank, t->dims, t->strides));
    OK(miopenGetTensorNumBytes(t->d, &t->bytes));
    t->p = space(t->bytes + guard_bytes);
    t->v = doubles(t->count);
    bool whole = t->type == miopenInt8 || t->type == miopenInt32 || t->type == miopenInt64;
    FOR(i, t->count) {
        random_state = random_state * 1664525 + 1013904223;
        t->v[i] = ((int)((random_state >> 16) % 33) - 16) / (whole ? 1.0 : 16.0);
    }
    return holding(t, t->v);
}

Tensor *tensor(miopenDataType_t type, enum layout layout, int rank, const int *dims) {
    Tensor *t = calloc(1, sizeof *t);
    t->type = type, t->rank = rank, t->count = 1;
    int stride = layout == CHANNELS_LAST ? dims[1] : 1;
    for (int axis = rank - 1; axis >= 0; axis--) {
        t->count *= t->dims[axis] = dims[axis];
        t->strides[axis] = stride;
        if (layout == CHANNELS_LAST && axis == 1)
            t->strides[axis] = 1;
        else
            stride = stride * dims[axis] + (layout == GAPS);
    }
    return allocated(t);
}

Tensor *like(const Tensor *model) { return allocated(memcpy(malloc(sizeof *model), model, sizeof *model)); }

double *download(const Tensor *t) {
    unsigned char *image = malloc(t->bytes + guard_bytes);
    double *values = doubles(t->count);
    OK(hipDeviceSynchronize());
    OK(hipMemcpy(image, t->p, t->bytes + guard_bytes, hipMemcpyDeviceToHost));
    FOR(i, t->count) {
        values[i] = load(t->type, image + byte_offset(t, i));
        memset(image + byte_offset(t, i), guard, element_size(t->type));
    }
    FOR(i, t->bytes + guard_bytes) CHECK(image[i] == guard);
    free(image);
    return values;
}

static double tolerance_of(miopenDataType_t type) {
    switch (type) {
    case miopenDouble: return 1e-12;
    case miopenFloat: return 1e-5;
    case miopenHalf: return 1.0 / 512;
    case miopenBFloat16: return 1.0 / 64;
    case miopenFloat8_fnuz: return 1.0 / 14;
    default: return 0;
    }
}

void expect(const char *file, int line, const char *name, const Tensor *t, const double *want, double tolerance) {
    double *got = download(t), largest = 0;
    FOR(i, t->count) if (isfinite(want[i])) largest = fmax(largest, fabs(want[i]));
    double allowed = largest * (tolerance ? tolerance : tolerance_of(t->type));
    FOR(i, t->count) {
        if (!(fabs(got[i] - want[i]) <= allowed || got[i] == want[i] || (isnan(got[i]) && isnan(want[i]))))
            fail(file, line, "%s[%d] is %.9g, not %.9g", name, i, got[i], want[i]);
    }
    free(got);
}

double *blended(const double *result, double alpha, double beta, const Tensor *t) {
    double *values = doubles(t->count);
    FOR(i, t->count) values[i] = alpha * result[i] + (beta ? beta * t->v[i] : 0);
    return values;
}

double dot(const double *values, const Tensor *t) {
    double sum = 0;
    FOR(i, t->count) sum += values[i] * t->v[i];
    return sum;
}

static bool passes(void (*run)(void)) {
    random_state = 1;
    if (setjmp(leave)) return false;
    OK(miopenCreate(&handle));
    run();
    OK(miopenDestroy(handle));
    return true;
}

/* Runs the tests whose names start with an argument, or all of them. */
int main(int argc, char **argv) {
    int failures = 0, ran = 0;
    setvbuf(stdout, NULL, _IOLBF, 0);
    FOR(i, test_count) {
        bool wanted = argc == 1;
        FOR(a, argc - 1) wanted |= strncmp(tests[i].name, argv[a + 1], strlen(argv[a + 1])) == 0;
        if (!wanted) continue;
        bool passed = passes(tests[i].run);
        printf("%s %s\n", passed ? "ok" : "FAIL", tests[i].name);
        failures += !passed, ran++;
    }
    return failures || !ran;
}
