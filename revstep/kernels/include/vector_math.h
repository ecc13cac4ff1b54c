/* Comparisons and elementary functions on simd.h's vectors, with PyTorch's treatment of NaN. */
#pragma once
#include <float.h>
#include "simd.h"

/* <math.h> would add a fifth to a light step's build, so its functions are named as builtins. */
#ifndef INFINITY
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#endif

/* A mask has a truth value for each lane. choose(m, a, b) is a where m is set, and otherwise b. */
#if defined(__AVX512F__)

typedef __mmask16 mask;
#define COMPARISON(name, op, code) \
    INLINE mask is_##name(vec a, vec b) { return X86_COMPARE(a, b, code); }
INLINE vec choose(mask m, vec a, vec b) { return X86(_mm512_mask_blend)(m, b, a); }
INLINE int all_set(mask m) { return m == (1 << LANES) - 1; }

#else

typedef bits mask;
#define COMPARISON(name, op, code) \
    INLINE mask is_##name(vec a, vec b) { return (mask)(a op b); }
INLINE vec choose(mask m, vec a, vec b) { return blend(m, a, b); }
INLINE int all_set(mask m) {
    lane_bits all = -1;
    for (int i = 0; i < LANES; i++) all &= m[i];
    return all != 0;
}

#endif

COMPARISON(gt, >, _CMP_GT_OQ)
COMPARISON(ge, >=, _CMP_GE_OQ)
COMPARISON(lt, <, _CMP_LT_OQ)
COMPARISON(le, <=, _CMP_LE_OQ)
COMPARISON(eq, ==, _CMP_EQ_OQ)
COMPARISON(ne, !=, _CMP_NEQ_UQ)

#define PASTE_(a, b, c, d, e) a##b##c##d##e
#define PASTE(a, b, c, d, e) PASTE_(a, b, c, d, e)
#if REAL_BYTES == 8
#define SUFFIX
#else
#define SUFFIX f
#endif
#define SCALAR(name) PASTE(__builtin_, name, SUFFIX, , )

/* The body of a function that applies the C library's `name` lane by lane. */
#define EACH(name, ...)                                            \
    vec r;                                                         \
    for (int i = 0; i < LANES; i++) r[i] = SCALAR(name)(__VA_ARGS__); \
    return r

/* Keeps the compiler from knowing a vector's value. It would work out a function of a constant by
 * itself, and may round it otherwise than the C library. Padding is a constant in some copies of a
 * stage's code, and would then not tie with an equal cell. */
#define HIDE(a) __asm__("" : "+m"(a))

/* These macros define vec_<name> for a function of <math.h>. A generated file uses them for the
 * functions that it needs. */
#define LANEWISE_UNARY(name) \
    static inline vec vec_##name(vec a) { HIDE(a); EACH(name, a[i]); }
#define LANEWISE_BINARY(name) \
    static inline vec vec_##name(vec a, vec b) { HIDE(a); HIDE(b); EACH(name, a[i], b[i]); }

/* For those of which glibc has vector forms, which are within 4 units in the last place. */
#if defined(__AVX2__) && defined(__GLIBC__) && (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 35)
#if VECTOR_BYTES == 64 && REAL_BYTES == 8
#define ABI _ZGVeN8
#elif VECTOR_BYTES == 64
#define ABI _ZGVeN16
#elif REAL_BYTES == 8
#define ABI _ZGVdN4
#else
#define ABI _ZGVdN8
#endif
#define UNARY(name)                                                   \
    __attribute__((const)) vec PASTE(ABI, v_, name, SUFFIX, )(vec);   \
    INLINE vec vec_##name(vec a) { return PASTE(ABI, v_, name, SUFFIX, )(a); }
#define BINARY(name)                                                        \
    __attribute__((const)) vec PASTE(ABI, vv_, name, SUFFIX, )(vec, vec);   \
    INLINE vec vec_##name(vec a, vec b) { return PASTE(ABI, vv_, name, SUFFIX, )(a, b); }
#else
#define UNARY LANEWISE_UNARY
#define BINARY LANEWISE_BINARY
#endif

UNARY(exp)
BINARY(pow)

INLINE vec vec_sqrt(vec a) {
#if defined(__AVX512F__)
    return X86(_mm512_sqrt)(a);
#elif defined(__AVX__)
    return X86(_mm256_sqrt)(a);
#elif defined(__aarch64__)
    return NEON(vsqrtq)(a);
#else
    EACH(sqrt, a[i]);
#endif
}

INLINE vec vec_abs(vec a) { return (vec)((bits)a & ~(bits)splat(-0.0)); }
INLINE vec vec_relu(vec a) { return choose(is_lt(a, splat(0)), splat(0), a); }
INLINE vec vec_maximum(vec a, vec b) { return choose(is_gt(a, b) | is_ne(a, a), a, b); }
INLINE vec vec_minimum(vec a, vec b) { return choose(is_lt(a, b) | is_ne(a, a), a, b); }
INLINE vec vec_clamp(vec a, vec low, vec high) { return vec_minimum(vec_maximum(a, low), high); }
INLINE vec vec_sigmoid(vec a) { return 1 / (1 + vec_exp(-a)); }

/* In float32, erf(x) is x P(x^2) / Q(x^2), a minimax fit that is within 6 units in the last place.
 * A network's GELUs take half the time so, as a call of libmvec spills every register. */
#if REAL_BYTES == 8
UNARY(erf)
#else
INLINE vec vec_erf(vec a) {
    const vec square = a * a, fourth = square * square; /* Estrin's scheme, for its short chains */
    const vec p01 = mul_add(square, splat(0.189720556), splat(1.12837911));
    const vec p23 = mul_add(square, splat(3.5811984e-3), splat(5.14987744e-2));
    const vec q01 = mul_add(square, splat(0.501467884), splat(1));
    const vec q23 = mul_add(square, splat(1.44267557e-2), splat(0.112800337));
    const vec q45 = mul_add(square, splat(2.31595823e-5), splat(1.05383026e-3));
    const vec q456 = mul_add(fourth, splat(-1.12209804e-7), q45);
    const vec p = mul_add(mul_add(fourth, splat(2.30382968e-4), p23), fourth, p01);
    const vec q = mul_add(mul_add(q456, fourth, q23), fourth, q01);
    const vec fit = a * p / q, one = (vec)((bits)splat(1) | ((bits)a & (bits)splat(-0.0)));
    return choose(is_gt(square, splat(3.92 * 3.92)) | is_gt(vec_abs(fit), splat(1)), one, fit);
}
#endif

/* Defines vec_<name>, which rounds to a whole number as the C library's `name` does. */
#if defined(__AVX512F__)
#define ROUNDING(name, mode, neon) \
    INLINE vec vec_##name(vec a) { return X86(_mm512_roundscale)(a, mode | _MM_FROUND_NO_EXC); }
#elif defined(__AVX__)
#define ROUNDING(name, mode, neon) \
    INLINE vec vec_##name(vec a) { return X86(_mm256_round)(a, mode | _MM_FROUND_NO_EXC); }
#elif defined(__aarch64__)
#define ROUNDING(name, mode, neon) \
    INLINE vec vec_##name(vec a) { return NEON(neon)(a); }
#else
#define ROUNDING(name, mode, neon) LANEWISE_UNARY(name)
#endif

ROUNDING(floor, _MM_FROUND_TO_NEG_INF, vrndmq)
ROUNDING(ceil, _MM_FROUND_TO_POS_INF, vrndpq)
ROUNDING(trunc, _MM_FROUND_TO_ZERO, vrndq)
ROUNDING(rint, _MM_FROUND_TO_NEAREST_INT, vrndnq)

/* With a fused multiply-add, |a| - q |b| is exact if it lies in [0, |b|). It does unless the
 * quotient q has rounded to another whole number, or an operand is not finite. */
static inline vec vec_fmod(vec a, vec b) {
#if defined(__AVX512F__) || defined(__FMA__) || defined(__aarch64__)
    const vec size = vec_abs(a), period = vec_abs(b);
    const vec rest = mul_add(-vec_trunc(size / period), period, size);
    if (all_set(is_ge(rest, splat(0)) & is_lt(rest, period)))
        return (vec)((bits)rest | ((bits)a & (bits)splat(-0.0)));
#endif
    EACH(fmod, a[i], b[i]);
}

/* Python's a % b, which has the sign of b. */
INLINE vec vec_remainder(vec a, vec b) {
    const vec rest = vec_fmod(a, b), zero = splat(0);
    return choose(is_ne(rest, zero) & (is_lt(rest, zero) ^ is_lt(b, zero)), rest + b, rest);
}

/* pow(a, b - 1), given `power` = pow(a, b). It is one division, unless that is out of range. */
INLINE vec vec_pow_decremented(vec a, vec b, vec power) {
    const vec size = vec_abs(power);
    const mask normal = is_ge(size, splat(REAL_BYTES == 8 ? DBL_MIN : FLT_MIN)) &
                        is_lt(size, splat(INFINITY)) & is_lt(vec_abs(a), splat(INFINITY)) &
                        is_ne(a, splat(0)) & is_lt(vec_abs(b), splat(1 << 23));
    return choose(normal, power / a, all_set(normal) ? power : vec_pow(a, b - 1));
}
