// What every kernel may use. It keeps to what C and HIP's C++ share, so that tests can compile it quickly for the host.
// They have their own versions of what is only for __HIP__.
// `real` is its compute type, and REAL names a maths function in that type.
typedef long long i64;
typedef unsigned long long u64;
#define HELPER static __device__ inline
#define INF __builtin_inf()
#define NOT_A_NUMBER __builtin_nan("")
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define UNROLL _Pragma("unroll")

// Without the address space, loads would be flat ones, for which every read of shared memory waits.
// Only NVRTC is told how many blocks should fit a multiprocessor: AMD's compiler would spill for it.
#ifdef __HIP__
#define GLOBAL(type, address) ((type *)(__attribute__((address_space(1))) type *)(address))
#define LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads)
// Of a normal float, to 1 ulp.
#define RECIPROCAL __builtin_amdgcn_rcpf
#endif

// n / d for n < 2³¹, by a word that holds d's multiplier and shift (Granlund and Montgomery).
#define DIVIDE(n, magic) (((unsigned)((u64)(unsigned)(n) * (unsigned)(magic) >> 32) + (n)) >> (unsigned)((magic) >> 32))

HELPER double as_double(i64 bits) { double x; __builtin_memcpy(&x, &bits, 8); return x; }
HELPER real least(real a, real b) { return a != a || a < b ? a : b; }
HELPER real greatest(real a, real b) { return a != a || a > b ? a : b; }

HELPER real sigmoid(real x) {
    real e = REAL(exp)(-REAL(fabs)(x)), numerator = x < 0 ? e : 1;
    return sizeof x == 4 ? numerator * RECIPROCAL(1 + e) : numerator / (1 + e);
}

HELPER i64 saturate(real x, i64 low, i64 high) { return x != x ? 0 : x <= (real)low ? low : x >= (real)high ? high : (i64)REAL(rint)(x); }
HELPER u64 saturate_u64(real x) { return !(x > 0) ? 0 : x >= 18446744073709551616.0 ? ~0ull : (u64)REAL(rint)(x); }

// The small formats are described as in package half.
HELPER float decode(unsigned bits, int fraction, int bias, unsigned sign, unsigned largest, unsigned infinity, unsigned nan) {
    unsigned magnitude = bits & ~sign;
    if (bits == nan || (magnitude > largest && magnitude != infinity)) return NOT_A_NUMBER;
    int exponent = magnitude >> fraction ? magnitude >> fraction : 1;
    float size = magnitude > largest ? (float)INF : ldexpf(magnitude - ((exponent - 1) << fraction), exponent - bias - fraction);
    return bits & sign ? -size : size;
}

HELPER unsigned encode(double x, int fraction, int bias, unsigned sign, unsigned largest, unsigned overflow, unsigned nan) {
    if (x != x) return nan;
    u64 raw;
    __builtin_memcpy(&raw, &x, 8);
    unsigned magnitude = overflow;
    int exponent = (int)(raw >> 52 & 0x7ff) - 1023;
    if (exponent < 128) {
        if (exponent < 1 - bias) exponent = 1 - bias;
        unsigned bits = ((exponent + bias - 1) << fraction) + (unsigned)rint(ldexp(fabs(x), fraction - exponent));
        if (bits <= largest) magnitude = bits;
    }
    return raw >> 63 && (magnitude || nan != sign) ? magnitude | sign : magnitude;
}

#ifdef __HIP__
HELPER float from_f16(unsigned short bits) { _Float16 x; __builtin_memcpy(&x, &bits, 2); return x; }
HELPER unsigned short to_f16(real x) { _Float16 rounded = x; unsigned short bits; __builtin_memcpy(&bits, &rounded, 2); return bits; }
#endif

HELPER float from_bf16(unsigned bits) { float x; bits <<= 16; __builtin_memcpy(&x, &bits, 4); return x; }

HELPER unsigned to_bf16(real x) {
    if (sizeof x == 8 || x != x) return encode(x, 7, 127, 0x8000, 0x7f7f, 0x7f80, 0x7fc0);
    unsigned bits;
    __builtin_memcpy(&bits, &x, 4);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Word i of a Philox4x32-10 stream, as a draw in [0, 1); see package philox.
HELPER float uniform(u64 seed, u64 offset, u64 i) {
    unsigned c0 = i >> 2, c1 = i >> 34, c2 = offset, c3 = offset >> 32, k0 = seed, k1 = seed >> 32;
    for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
        u64 p0 = (u64)c0 * 0xD2511F53, p1 = (u64)c2 * 0xCD9E8D57;
        c0 = p1 >> 32 ^ c1 ^ k0, c1 = p1, c2 = p0 >> 32 ^ c3 ^ k1, c3 = p0;
    }
    return ((i & 2 ? i & 1 ? c3 : c2 : i & 1 ? c1 : c0) >> 8) / 16777216.0f;
}

// ln(exp a + exp b).
HELPER double log_add(double a, double b) { return a == -INF ? b : b == -INF ? a : a > b ? a + log1p(exp(b - a)) : b + log1p(exp(a - b)); }
