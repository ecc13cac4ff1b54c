/* Reading and writing one vector of a row's cells, for generated C.
 *
 * Cell y of a row is p[stride * y]. Only an edge vector can overhang a row of `ny` cells, or leave
 * the piece that is being read. Every argument but p and y is usually a constant.
 */
#pragma once
#include "vector_math.h"

/* The lanes of the vector at y that lie from `start` to `stop`. */
INLINE mask lanes_between(int64_t y, int64_t start, int64_t stop) {
#if defined(__AVX512F__)
    const int64_t low = start - y, high = stop - y;
    return _bzhi_u32(~0u, high < 0 ? 0 : high > LANES ? LANES : high) &
           ~_bzhi_u32(~0u, low < 0 ? 0 : low > LANES ? LANES : low);
#else
    const bits cell = (bits){EACH_LANE(0)} + (lane_bits)y;
    return (cell >= (lane_bits)start) & (cell < (lane_bits)stop);
#endif
}

INLINE mask uniform_mask(int truth) { return lanes_between(0, 0, truth * LANES); }

static __attribute__((noinline)) vec lane_by_lane(vec x, const real *p, int64_t stride, int64_t y,
                                                  int64_t start, int64_t stop) {
    for (int64_t i = start > y ? start - y : 0; i < LANES && y + i < stop; i++)
        x[i] = p[stride * (y + i)];
    return x;
}

/* x, with the cells from `start` to `stop` read into their lanes. */
INLINE vec load_between(vec x, const real *p, int64_t stride, int64_t y, int64_t start, int64_t stop) {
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

INLINE vec load_strided(const real *p, int64_t stride, int64_t y) {
    if (stride == 0 || stride == 1) return stride ? load(p + y) : splat(*p);
    return lane_by_lane(splat(0), p, stride, y, y, y + LANES);
}

INLINE vec load_cells(int edge, const real *p, int64_t stride, int64_t y, int64_t ny) {
    return edge && stride && ny % LANES ? load_between(splat(0), p, stride, y, 0, ny) : load_strided(p, stride, y);
}

INLINE void store_cells(int edge, real *p, int64_t stride, int64_t y, int64_t ny, vec x) {
    const int count = edge && ny % LANES && ny - y < LANES ? ny - y : LANES;
    if (stride != 1)
        for (int i = 0; i < count; i++) p[stride * (y + i)] = x[i];
    else if (edge && ny % LANES)
        store_part(p + y, x, count);
    else
        store(p + y, x);
}

/* Zero in the lanes that overhang the row. */
INLINE vec zero_overhang(int edge, int64_t y, int64_t ny, vec x) {
    return edge && ny % LANES ? choose(lanes_between(y, 0, ny), x, splat(0)) : x;
}

/* The sum of `count` rows that lie `apart`. */
INLINE vec partial_sum(int edge, const real *p, int64_t stride, int64_t y, int64_t ny, int64_t apart,
                int64_t count) {
    vec even = count % 2 ? load_cells(edge, p + (count - 1) * apart, stride, y, ny) : splat(0), odd = {0};
    for (int64_t k = 0; k + 1 < count; k += 2) {
        even += load_cells(edge, p + k * apart, stride, y, ny);
        odd += load_cells(edge, p + (k + 1) * apart, stride, y, ny);
    }
    return even + odd;
}

/* LANES listed cells. Zen's own gather instruction is slower than this. */
INLINE vec load_indexed(const real *p, const int32_t *index) {
    vec x;
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) x[i] = p[index[i]];
    return x;
}

/* In these, lane i has the field p + i * apart and entry i * next of the tables. The first `count`
 * lanes exist. */

INLINE vec gather(const real *p, int64_t apart, const int32_t *index, int next, int64_t count) {
    if (next && count >= LANES) return load_indexed(p, index);
    vec x = {0};
    for (int i = 0; i < LANES && i < count; i++) x[i] = p[i * apart + index[i * next]];
    return x;
}

INLINE void scatter(real *p, int64_t apart, const int32_t *places, int next, int64_t count, vec x) {
    for (int i = 0; i < LANES && i < count; i++)
        if (places[i * next] >= 0) p[i * apart + places[i * next]] = x[i];
}

/* Lane i is the sum of the lanes of rows[i]. */
INLINE vec lane_sums(vec rows[LANES]) {
#pragma GCC unroll 4
    for (int n = LANES / 2; n; n /= 2)
#pragma GCC unroll 8
        for (int i = 0; i < n; i++)
            rows[i] = ALTERNATE(rows[2 * i], rows[2 * i + 1], 0) +
                      ALTERNATE(rows[2 * i], rows[2 * i + 1], 1);
    return rows[0];
}

/* Entry j has the weight 1, weights[j] or weights[order[j]], as `weighted` is 0, 1 or 2.
 *
 * A mesh's rows are short and unequal, and a loop over each would
 * mispredict its end. So all their terms are listed at once, and each row is one masked load. */
INLINE vec segment_sum(const real *p, int64_t apart, const int32_t *starts, const int32_t *ends,
                    int next, int64_t count, const int32_t *indices, const real *weights,
                    int weighted, const int32_t *order) {
    enum { MOST = 32 * LANES };
    if (next && count >= LANES && ends == starts + 1 && ends[LANES - 1] - starts[0] <= MOST) {
        const int64_t first = starts[0], last = ends[LANES - 1];
        real terms[MOST + LANES];
        vec rows[LANES];
        for (int64_t j = first; j < last; j += LANES) { /* tables.py pads the tables */
            vec x = load_indexed(p, indices + j);
            if (weighted == 1) x *= load_between(splat(0), weights, 1, j, 0, last);
            if (weighted == 2) x *= load_indexed(weights, order + j);
            store(terms + j - first, x);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) {
            rows[i] = load_between(splat(0), terms - first, 1, starts[i], 0, ends[i]);
            for (int64_t j = starts[i] + LANES; j < ends[i]; j += LANES)
                rows[i] += load_between(splat(0), terms - first, 1, j, 0, ends[i]);
        }
        return lane_sums(rows);
    }
    real sums[LANES] = {0};
    for (int i = 0; i < LANES && i < count; i++)
        for (int64_t j = starts[i * next]; j < ends[i * next]; j++)
            sums[i] += p[i * apart + indices[j]] *
                       (weighted ? weights[weighted > 1 ? order[j] : j] : 1);
    return load(sums);
}
