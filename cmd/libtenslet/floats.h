/* Go and the kernels assume the default floating-point modes: rounding to
 * nearest, subnormals kept, and no traps. A host may have set others, which new threads inherit. */
#ifndef TENSLET_FLOATS_H
#define TENSLET_FLOATS_H

#include <stdint.h>

#if defined(__x86_64__)
enum { default_modes = 0x1f80, status_flags = 0x3f };
static inline uint64_t float_modes(void) { return __builtin_ia32_stmxcsr(); }
static inline void set_float_modes(uint64_t modes) { __builtin_ia32_ldmxcsr(modes); }
#elif defined(__aarch64__)
enum { default_modes = 0, status_flags = 0 };
static inline uint64_t float_modes(void) {
    uint64_t modes;
    __asm__ volatile("mrs %0, fpcr" : "=r"(modes));
    return modes;
}
static inline void set_float_modes(uint64_t modes) { __asm__ volatile("msr fpcr, %0" : : "r"(modes)); }
#else
enum { default_modes = 0, status_flags = 0 };
static inline uint64_t float_modes(void) { return default_modes; }
static inline void set_float_modes(uint64_t modes) { (void)modes; }
#endif

/* Returns the host's modes, for restore_floats. Setting them is slow, and is seldom needed. */
static inline uint64_t use_default_floats(void) {
    uint64_t modes = float_modes();
    if ((modes & ~status_flags) != default_modes) set_float_modes(default_modes);
    return modes;
}

static inline void restore_floats(uint64_t modes) {
    if ((modes & ~status_flags) != default_modes) set_float_modes(modes);
}

#endif
