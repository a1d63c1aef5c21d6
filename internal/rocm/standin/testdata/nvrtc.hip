// What HIP's language has and CUDA's lacks, for compiling the kernels with NVRTC.
#define __builtin_memcpy memcpy
#define __builtin_inf() __longlong_as_double(0x7ffll << 52)
#define __builtin_nan(text) __longlong_as_double(0xfffll << 51)
#define __shfl_xor(x, lanes) __shfl_xor_sync(~0u, x, lanes)
// With __cvta_global_to_generic, NVRTC 12.9 never finishes compiling attention.
#define GLOBAL(type, address) ((type *)(address))
#define LAUNCH_BOUNDS __launch_bounds__
#define RECIPROCAL(x) __fdividef(1, x)

static __device__ inline float from_f16(unsigned short bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
static __device__ inline unsigned short round_to_f16(float x) { unsigned short bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
static __device__ inline unsigned short round_to_f16(double x) { unsigned short bits; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x)); return bits; }
#define to_f16(x) round_to_f16((real)(x))
