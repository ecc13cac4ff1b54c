/* Reading and writing one vector of a row's cells, for generated C.
 *
 * Cell y of a row is p[stride * y]. Only an edge vector can overhang a row of `ny` cells, or leave
 * the piece that is being read. Every argument but p and y is usually a constant.
 */
#pragma once
#include "vector_math.h"

#if defined(__AVX512F__)
INLINE uint32_t first_lanes(int64_t count) {
    const int64_t at_most_all = count > LANES ? LANES : count;
    return _bzhi_u32(~0u, count < 0 ? 0 : at_most_all);
}
#endif

/* The lanes of the vector at y that lie from `start` to `stop`. */
INLINE mask lanes_between(int64_t y, int64_t start, int64_t stop) {
#if defined(__AVX512F__)
    const int64_t low = start - y, high = stop - y;
    return first_lanes(high) & ~first_lanes(low);
#else
    const bits cell = (bits){EACH_LANE(0)} + (lane_bits)y;
    return (cell >= (lane_bits)start) & (cell < (lane_bits)stop);
#endif
}

/* All lanes, or none. */
INLINE mask uniform_mask(int truth) { return lanes_between(0, 0, truth * LANES); }

/* A whole vector. It touches no memory before its lowest cell or after its highest. */
INLINE vec load_strided(const real *p, int64_t stride, int64_t y) {
    p += stride * y;
    if (stride == 0) return splat(*p);
    if (stride == 1) return load(p);
    if (stride == -1) return REVERSED(load(p - (LANES - 1)));
    if (stride == 2) {
        const vec high = load(p + LANES - 1);
        return ALTERNATE(load(p), WINDOW(high, high, 1), 0);
    }
    vec x = {0};
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) x[i] = p[stride * i];
    return x;
}

/* load_between for any stride and any target. */
static __attribute__((noinline)) vec lane_by_lane(vec x, const real *p, int64_t stride, int64_t y,
                                                  int64_t start, int64_t stop) {
    if (start <= y && y + LANES <= stop) return load_strided(p, stride, y);
    for (int64_t i = start > y ? start - y : 0; i < LANES && y + i < stop; i++)
        x[i] = p[stride * (y + i)];
    return x;
}

/* x, with the cells from `start` to `stop` read into their lanes. */
INLINE vec load_between(vec x, const real *p, int64_t stride, int64_t y, int64_t start,
                        int64_t stop) {
    if (stride == 0) return choose(lanes_between(y, start, stop), splat(*p), x);
    if (__builtin_constant_p(stop - start) && stop - start == 1)
        return choose(lanes_between(y, start, stop), splat(p[stride * start]), x);
#if defined(__AVX512F__)
    if (stride == 1) return X86(_mm512_mask_loadu)(x, lanes_between(y, start, stop), p + y);
#elif defined(__AVX__)
    const mask lanes = lanes_between(y, start, stop);
    if (stride == 1) return choose(lanes, X86(_mm256_maskload)(p + y, (__m256i)lanes), x);
#endif
    return lane_by_lane(x, p, stride, y, start, stop);
}

/* load_between into zeros, which on AVX needs no blend. */
INLINE vec load_only(const real *p, int64_t stride, int64_t y, int64_t start, int64_t stop) {
    const int is_whole = start <= y && y + LANES <= stop;
    if (__builtin_constant_p(is_whole) && is_whole) return load_strided(p, stride, y);
#if defined(__AVX__) && !defined(__AVX512F__)
    if (stride == 1 && !(__builtin_constant_p(stop - start) && stop - start == 1))
        return X86(_mm256_maskload)(p + y, (__m256i)lanes_between(y, start, stop));
#endif
    return load_between(splat(0), p, stride, y, start, stop);
}

/* A spaced piece has every `period`-th cell from `start` to `stop`, and its cell y is
 * p[y / period * stride]. These are its lanes in the vector at y, which is a multiple of LANES. */
INLINE mask lanes_spaced(int64_t y, int64_t start, int64_t stop, int period) {
    const int phase = LANES % period ? y % period : 0;
    vec remainders;
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) remainders[i] = (phase + i) % period;
    return lanes_between(y, start, stop) & is_eq(remainders, splat(start % period));
}

/* load_spaced for any period, and at the ends of the piece. */
static __attribute__((noinline)) vec spaced_lane_by_lane(vec x, const real *p, int64_t stride,
                                                         int64_t y, int64_t start, int64_t stop,
                                                         int period) {
    int64_t cell = y > start ? y + (period - (y - start) % period) % period : start;
    for (int64_t k = cell / period; cell < stop && cell < y + LANES; cell += period, k++)
        x[cell - y] = p[k * stride];
    return x;
}

/* x, with the cells of a spaced piece read into their lanes. If the period divides LANES, those
 * are the same lanes in every vector, which the compiler fills without a branch. */
INLINE vec load_spaced(vec x, const real *p, int64_t stride, int64_t y, int64_t start, int64_t stop,
                       int period) {
    if (start >= stop) return x;
    const int lane = start % period;
    if (LANES % period || y + lane < start || y + lane + LANES - period >= stop)
        return spaced_lane_by_lane(x, p, stride, y, start, stop, period);
    const int64_t first = (uint64_t)y / period;
#pragma GCC unroll 16
    for (int k = 0; k < LANES / period; k++) x[lane + k * period] = p[(first + k) * stride];
    return x;
}

/* The cells that exist. Only if `edge` is set can the vector overhang the row. */
INLINE vec load_cells(int edge, const real *p, int64_t stride, int64_t y, int64_t ny) {
    if (edge && stride && ny % LANES) return load_only(p, stride, y, 0, ny);
    return load_strided(p, stride, y);
}

INLINE void store_cells(int edge, real *p, int64_t stride, int64_t y, int64_t ny, vec x) {
    const int count = edge && ny % LANES && ny - y < LANES ? ny - y : LANES;
    if (stride != 1)
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) {
            if (i < count) p[stride * (y + i)] = x[i];
        }
    else if (edge && ny % LANES)
        store_part(p + y, x, count);
    else
        store(p + y, x);
}

/* Stores the cells from `start` to `stop`, of a vector whose type has the suffix t. */
#define STORE_BETWEEN(t, p, stride, y, start, stop, x)                                 \
    if (start <= y && y + LANES <= stop)                                               \
        store_cells##t(0, p, stride, y, stop, x);                                      \
    else                                                                               \
        for (int64_t i = start > y ? start - y : 0; i < LANES && y + i < stop; i++)    \
            (p)[stride * (y + i)] = x[i];

/* Zero in the lanes that overhang the row. */
INLINE vec zero_overhang(int edge, int64_t y, int64_t ny, vec x) {
    return edge && ny % LANES ? choose(lanes_between(y, 0, ny), x, splat(0)) : x;
}

/* x, whose type has the suffix t, with `rest` in the lanes that overhang the row. */
#define IN_ROW(t, x, rest) (EDGE && NY % LANES ? choose##t(lanes_between(y, 0, NY), x, rest) : x)

/* Combines the two halves of x, and then the halves of that, until the first lane has them all. */
#define FOLD_LANES(x, combine)                                                         \
    if (LANES > 8) x = combine(x, WINDOW(x, x, 8 % LANES));                            \
    if (LANES > 4) x = combine(x, WINDOW(x, x, 4 % LANES));                            \
    if (LANES > 2) x = combine(x, WINDOW(x, x, 2 % LANES));                            \
    x = combine(x, WINDOW(x, x, 1));

INLINE vec vec_sum(vec a, vec b) { return a + b; }

INLINE real sum_of_lanes(vec x) {
    FOLD_LANES(x, vec_sum)
    return x[0];
}

INLINE real max_of_lanes(vec x) {
    FOLD_LANES(x, vec_maximum)
    return x[0];
}

/* The sum of `count` rows that are `apart` reals apart. */
INLINE vec partial_sum(int edge, const real *p, int64_t stride, int64_t y, int64_t ny,
                       int64_t apart, int64_t count) {
    vec even = splat(0), odd = splat(0);
    if (count % 2) even = load_cells(edge, p + (count - 1) * apart, stride, y, ny);
    for (int64_t k = 0; k + 1 < count; k += 2) {
        even += load_cells(edge, p + k * apart, stride, y, ny);
        odd += load_cells(edge, p + (k + 1) * apart, stride, y, ny);
    }
    return even + odd;
}

/* Their maximum, or NaN where any is NaN. Four chains hide the latency of a comparison. */
INLINE vec partial_max(int edge, const real *p, int64_t stride, int64_t y, int64_t ny,
                       int64_t apart, int64_t count) {
    const vec first = load_cells(edge, p, stride, y, ny);
    vec a = first, b = first, c = first, d = first;
    for (int64_t k = 1; k < count % 4; k++)
        a = vec_maximum(a, load_cells(edge, p + k * apart, stride, y, ny));
    for (int64_t k = count % 4; k < count; k += 4) {
        a = vec_maximum(a, load_cells(edge, p + k * apart, stride, y, ny));
        b = vec_maximum(b, load_cells(edge, p + (k + 1) * apart, stride, y, ny));
        c = vec_maximum(c, load_cells(edge, p + (k + 2) * apart, stride, y, ny));
        d = vec_maximum(d, load_cells(edge, p + (k + 3) * apart, stride, y, ny));
    }
    return vec_maximum(vec_maximum(a, b), vec_maximum(c, d));
}
