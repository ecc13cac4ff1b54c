/* Vectors of other dtypes than `real`, for generated C: counters, indices, masks, a second float.
 *
 * They have as many lanes as `vec`, whatever their width, so that one loop serves them all. The
 * macros at the end define a dtype's types and helpers, under the names in vector_math.h and cells.h
 * with a suffix: `vec_i64`, `choose_i64`. They leave it to the compiler to find vector instructions.
 *
 * Integers are unsigned in registers, so that their arithmetic wraps as PyTorch's does.
 */
#pragma once
#include "cells.h"

/* A mask as all ones or all zeros in each lane, and back. */
#if defined(__AVX512F__)
INLINE bits mask_to_bits(mask m) { return (bits)choose(m, (vec)~(bits){0}, splat(0)); }
INLINE mask bits_to_mask(bits b) { return is_ne(blend(b, splat(1), splat(0)), splat(0)); }
#else
INLINE bits mask_to_bits(mask m) { return m; }
INLINE mask bits_to_mask(bits b) { return b; }
#endif

/* Lanes of all ones or all zeros, as bytes and back. GCC would convert those one at a time. */
typedef int8_t byte_bits __attribute__((vector_size(LANES)));
#if defined(__AVX2__) && !defined(__clang__) && __GNUC__ >= 12
#if REAL_BYTES == 8
#define LANE "q"
#else
#define LANE "d"
#endif

INLINE byte_bits bits_to_bytes(bits b) {
    byte_bits bytes;
#if defined(__AVX512F__)
    __asm__("vpmov" LANE "b %1, %x0" : "=x"(bytes) : "v"(b));
#else
    __asm__("vextracti128 $1, %1, %x0; vpackssdw %x0, %x1, %x0; vpacksswb %x0, %x0, %x0"
            : "=&x"(bytes)
            : "x"(b));
    if (REAL_BYTES == 8) __asm__("vpacksswb %x0, %x0, %x0" : "+x"(bytes));
#endif
    return bytes;
}

INLINE bits bytes_to_bits(byte_bits lanes) {
    bits b;
    __asm__("vpmovsxb" LANE " %x1, %0" : "=v"(b) : "x"(lanes));
    return b;
}
#undef LANE
#else
INLINE byte_bits bits_to_bytes(bits b) { return __builtin_convertvector(b, byte_bits); }
INLINE bits bytes_to_bits(byte_bits lanes) { return __builtin_convertvector(lanes, bits); }
#endif

/* Such lanes, from the width of `real` to that of the vector type V, and from any width back. */
#define RESIZE_BITS(b, V)                                                                          \
    (sizeof(V) == LANES ? __builtin_convertvector(bits_to_bytes(b), V)                             \
                        : __builtin_convertvector(b, V))
#define AS_BITS(b)                                                                                 \
    (sizeof(b) == LANES ? bytes_to_bits(__builtin_convertvector(b, byte_bits))                     \
                        : __builtin_convertvector(b, bits))

/* x in another dtype. The suffix of `real` is empty. */
typedef vec signed_vec;
#define CONVERT(x, from, to) (vec##to) __builtin_convertvector((signed_vec##from)(x), signed_vec##to)

#define DEFINE_COMPARISON(t, name, op)                                                             \
    INLINE mask is_##name##t(vec##t a, vec##t b) {                                                 \
        return bits_to_mask(AS_BITS((signed_vec##t)a op(signed_vec##t) b));                        \
    }

/* T is the dtype in memory, U that in registers, and I the signed integer of the same size. */
#define DEFINE_DTYPE(t, T, U, I)                                                                   \
    typedef U vec##t __attribute__((vector_size(LANES * sizeof(T))));                              \
    typedef T signed_vec##t __attribute__((vector_size(LANES * sizeof(T))));                       \
    typedef I bits##t __attribute__((vector_size(LANES * sizeof(T))));                             \
    DEFINE_COMPARISON(t, gt, >)                                                                    \
    DEFINE_COMPARISON(t, ge, >=)                                                                   \
    DEFINE_COMPARISON(t, lt, <)                                                                    \
    DEFINE_COMPARISON(t, le, <=)                                                                   \
    DEFINE_COMPARISON(t, eq, ==)                                                                   \
    DEFINE_COMPARISON(t, ne, !=)                                                                   \
    INLINE vec##t splat##t(T x) { return (U)x - (vec##t){0}; }                                     \
    INLINE vec##t choose##t(mask m, vec##t a, vec##t b) {                                          \
        const bits##t chosen = RESIZE_BITS(mask_to_bits(m), bits##t);                              \
        return (vec##t)((chosen & (bits##t)a) | (~chosen & (bits##t)b));                           \
    }                                                                                              \
    INLINE vec##t vec_relu##t(vec##t a) {                                                          \
        return choose##t(is_lt##t(a, splat##t(0)), splat##t(0), a);                                \
    }                                                                                              \
    INLINE vec##t vec_maximum##t(vec##t a, vec##t b) {                                             \
        return choose##t(is_gt##t(a, b) | is_ne##t(a, a), a, b);                                   \
    }                                                                                              \
    INLINE vec##t vec_minimum##t(vec##t a, vec##t b) {                                             \
        return choose##t(is_lt##t(a, b) | is_ne##t(a, a), a, b);                                   \
    }                                                                                              \
    INLINE vec##t load_between##t(vec##t x, const T *p, int64_t stride, int64_t y, int64_t start,  \
                                  int64_t stop) {                                                  \
        for (int64_t i = start > y ? start - y : 0; i < LANES && y + i < stop; i++)                \
            x[i] = p[stride * (y + i)];                                                            \
        return x;                                                                                  \
    }                                                                                              \
    INLINE vec##t load_spaced##t(vec##t x, const T *p, int64_t stride, int64_t y, int64_t start,   \
                                 int64_t stop, int period) {                                       \
        for (int64_t cell = start > y ? start : y; cell < y + LANES && cell < stop; cell++)        \
            if ((cell - start) % period == 0) x[cell - y] = p[cell / period * stride];             \
        return x;                                                                                  \
    }                                                                                              \
    INLINE vec##t load_strided##t(const T *p, int64_t stride, int64_t y) {                         \
        vec##t x = {0};                                                                            \
        if (stride == 0) return splat##t(*p);                                                      \
        if (stride == 1)                                                                           \
            __builtin_memcpy(&x, p + y, sizeof x);                                                 \
        else                                                                                       \
            _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) x[i] = p[stride * (y + i)];   \
        return x;                                                                                  \
    }                                                                                              \
    INLINE vec##t load_cells##t(int edge, const T *p, int64_t stride, int64_t y, int64_t ny) {     \
        if (edge && stride && ny % LANES) return load_between##t(splat##t(0), p, stride, y, 0, ny); \
        return load_strided##t(p, stride, y);                                                      \
    }                                                                                              \
    INLINE void store_cells##t(int edge, T *p, int64_t stride, int64_t y, int64_t ny, vec##t x) {  \
        const int count = edge && ny % LANES && ny - y < LANES ? ny - y : LANES;                   \
        if (stride == 1 && count == LANES)                                                         \
            __builtin_memcpy(p + y, &x, sizeof x);                                                 \
        else                                                                                       \
            for (int i = 0; i < count; i++) p[stride * (y + i)] = x[i];                            \
    }                                                                                              \
    INLINE vec##t partial_sum##t(int edge, const T *p, int64_t stride, int64_t y, int64_t ny,      \
                                 int64_t apart, int64_t count) {                                   \
        vec##t sum = {0};                                                                          \
        for (int64_t k = 0; k < count; k++) sum += load_cells##t(edge, p + k * apart, stride, y, ny); \
        return sum;                                                                                \
    }

#define DEFINE_FLOAT(t, T, I)                                                                      \
    DEFINE_DTYPE(t, T, T, I)                                                                       \
    INLINE vec##t vec_abs##t(vec##t a) { return (vec##t)((bits##t)a & ~(bits##t)splat##t(-0.0)); } \
    INLINE vec##t mul_add##t(vec##t a, vec##t b, vec##t c) { return a * b + c; }                   \
    INLINE T sum_of_lanes##t(vec##t x) {                                                           \
        for (int half = LANES / 2; half; half /= 2)                                                \
            for (int i = 0; i < half; i++) x[i] += x[i + half];                                    \
        return x[0];                                                                               \
    }

#define DEFINE_INTEGER(t, T, U, I)                                                                 \
    DEFINE_DTYPE(t, T, U, I)                                                                       \
    INLINE vec##t vec_abs##t(vec##t a) { return choose##t(is_lt##t(a, splat##t(0)), -a, a); }      \
    INLINE vec##t vec_integer_floor_div##t(vec##t a, vec##t b) {                                   \
        vec##t quotient;                                                                           \
        for (int i = 0; i < LANES; i++) {                                                          \
            const T dividend = a[i], divisor = (T)b[i] < 1 ? 1 : b[i];                             \
            quotient[i] = dividend / divisor - (dividend % divisor < 0);                           \
        }                                                                                          \
        return quotient;                                                                           \
    }
