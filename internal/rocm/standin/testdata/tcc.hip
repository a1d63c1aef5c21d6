// What HIP's language has and C lacks. The compiler does not optimise, so what it would call often is a macro here, or is native code in host.c.
#define __global__
#define __device__
#define __shared__ static
#define _Pragma(text)
#define bool _Bool
#define true 1
#define false 0
#define GLOBAL(type, address) ((type *)(address))
#define LAUNCH_BOUNDS(threads, blocks)
#define RECIPROCAL(x) (1 / (float)(x))

static double standin_zero;
#define __builtin_inf() (1.0 / standin_zero)
#define __builtin_nan(text) (standin_zero / standin_zero)
#define MOVE(type, to, from) (void)(*(type *)(to) = *(type *)(from))
#define __builtin_memcpy(to, from, bytes) ((bytes) == 8 ? MOVE(long long, to, from) : MOVE(int, to, from))

#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(erf) UNARY(sin) UNARY(cos) UNARY(tan)
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) BINARY(pow) BINARY(fmod) BINARY(atan2)
double ldexp(double, int);
float ldexpf(float, int);
#define fmaf(x, y, z) ((x) * (y) + (z))

struct {
    const float *halves;
    unsigned short (*to_half)(double);
    void (*barrier)(int);
    double (*shuffle)(double, int);
    int misaligned;
} standin;
#define from_f16(bits) standin.halves[(unsigned short)(bits)]
#define to_f16(x) standin.to_half((real)(x))
#define __syncthreads() standin.barrier(__LINE__)
#define __shfl_xor(x, lanes) (real)standin.shuffle(x, lanes)
static void *__builtin_assume_aligned(const void *p, int bytes) { standin.misaligned |= (unsigned long)p & (bytes - 1); return (void *)p; }

static struct { unsigned x; } blockIdx, threadIdx, gridDim;
