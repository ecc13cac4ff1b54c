/* The widest vector of reals, of REAL_BYTES each, that the target has, and the few operations
 * on it that C lacks.
 *
 * Built on the vector extension of GCC and Clang. Sources are compiled with -ffp-contract=off, so
 * a multiply and an add fuse only through mul_add: every inlined copy of a formula rounds alike.
 */
#pragma once
#include <stdint.h>
#include "intrinsics.h"

#define INLINE static inline __attribute__((always_inline))

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define LANES (VECTOR_BYTES / REAL_BYTES)

#if REAL_BYTES == 8
typedef double real;
typedef int64_t lane_bits;
#define X86(name) name##_pd
#define X86_COMPARE _mm512_cmp_pd_mask
#define NEON(name) name##_f64
#else
typedef float real;
typedef int32_t lane_bits;
#define X86(name) name##_ps
#define X86_COMPARE _mm512_cmp_ps_mask
#define NEON(name) name##_f32
#endif

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(REAL_BYTES)));
typedef lane_bits bits __attribute__((vector_size(VECTOR_BYTES)));

/* COUNTING(n, by) lists n, n + by, ..., with one number for each lane. */
#define TWO_LANES(n, by) n, n + by
#define FOUR_LANES(n, by) TWO_LANES(n, by), TWO_LANES(n + 2 * by, by)
#define EIGHT_LANES(n, by) FOUR_LANES(n, by), FOUR_LANES(n + 4 * by, by)
#if LANES == 2
#define COUNTING TWO_LANES
#elif LANES == 4
#define COUNTING FOUR_LANES
#elif LANES == 8
#define COUNTING EIGHT_LANES
#else
#define COUNTING(n, by) EIGHT_LANES(n, by), EIGHT_LANES(n + 8 * by, by)
#endif
#define EACH_LANE(n) COUNTING(n, 1)

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (bits){__VA_ARGS__})
#endif

/* Lanes of a followed by b, from lane n on: consecutive ones, or every other. */
#define WINDOW(a, b, n) SHUFFLE(a, b, COUNTING(n, 1))
#define ALTERNATE(a, b, n) SHUFFLE(a, b, COUNTING(n, 2))
#define REVERSED(a) SHUFFLE(a, a, COUNTING(LANES - 1, -1))

INLINE vec splat(real x) { return x - (vec){0}; }
INLINE vec load(const real *p) { return *(const unaligned_vec *)p; }
INLINE void store(real *p, vec x) { *(unaligned_vec *)p = x; }
INLINE vec blend(bits mask, vec a, vec b) { return (vec)((mask & (bits)a) | (~mask & (bits)b)); }
INLINE bits lanes_below(int n) { return (bits){EACH_LANE(0)} < (lane_bits)n; }

/* The *_part functions touch the first n lanes' memory only; the other lanes load as zero. */
#if defined(__AVX512F__)

INLINE vec load_part(const real *p, int n) { return X86(_mm512_maskz_loadu)((1u << n) - 1, p); }
INLINE void store_part(real *p, vec x, int n) { X86(_mm512_mask_storeu)(p, (1u << n) - 1, x); }
INLINE vec with_lane(vec x, int n, real y) { return X86(_mm512_mask_mov)(x, 1u << n, splat(y)); }
INLINE vec if_positive(vec v, vec a, vec b) {
    return X86(_mm512_mask_blend)(X86_COMPARE(v, splat(0), _CMP_GT_OQ), b, a);
}

#else

#if defined(__AVX__)
INLINE vec load_part(const real *p, int n) {
    return X86(_mm256_maskload)(p, (__m256i)lanes_below(n));
}
#else
INLINE vec load_part(const real *p, int n) {
    vec x = {0};
    for (int i = 0; i < LANES; i++)
        if (i < n) x[i] = p[i];
    return x;
}
#endif
INLINE void store_part(real *p, vec x, int n) {
    if (n == LANES)
        store(p, x);
    else
        for (int i = 0; i < LANES - 1; i++)
            if (i < n) p[i] = x[i];
}
INLINE vec with_lane(vec x, int n, real y) {
    return blend((bits){EACH_LANE(0)} == (lane_bits)n, splat(y), x);
}
INLINE vec if_positive(vec v, vec a, vec b) { return blend((bits)(v > splat(0)), a, b); }

#endif

/* a * b + c, rounded once if the target can. */
INLINE vec mul_add(vec a, vec b, vec c) {
#if defined(__AVX512F__)
    return X86(_mm512_fmadd)(a, b, c);
#elif defined(__FMA__)
    return X86(_mm256_fmadd)(a, b, c);
#elif defined(__aarch64__)
    return NEON(vfmaq)(c, a, b);
#elif defined(__FP_FAST_FMA) && defined(__FP_FAST_FMAF) /* POWER, RISC-V and others */
    for (int i = 0; i < LANES; i++)
        c[i] = REAL_BYTES == 8 ? __builtin_fma(a[i], b[i], c[i]) : __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

/* A store past the caches, which spares memory the read of each line that is about to be
 * overwritten. p must be aligned to the vector, and stream_fence must precede any other thread's
 * read. */
INLINE void stream(real *p, vec x) {
#if defined(__AVX512F__)
    X86(_mm512_stream)(p, x);
#elif defined(__AVX__)
    X86(_mm256_stream)(p, x);
#else
    store(p, x);
#endif
}

INLINE void stream_fence(void) {
#if defined(__AVX__)
    _mm_sfence();
#endif
}

/* The sum of the lanes, in a fixed order. */
INLINE real lane_sum(vec x) {
#if LANES > 8
    x += WINDOW(x, x, 8);
#endif
#if LANES > 4
    x += WINDOW(x, x, 4);
#endif
#if LANES > 2
    x += WINDOW(x, x, 2);
#endif
    return x[0] + x[1];
}
