/* Gathers, scatters and sums through the tables of ir/tables.py, for generated C. */
#pragma once
#include "cells.h"

/* index[i], which is not negative. Gathers are bound by their loads, so two indices share one. */
INLINE uint64_t index_at(const int32_t *index, int i) {
    uint64_t pair;
    __builtin_memcpy(&pair, index + i / 2 * 2, sizeof pair);
    return i % 2 == (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) ? pair >> 32 : (uint32_t)pair;
}

#define TWO_INDEXED(i) p[index_at(index, i)], p[index_at(index, i + 1)]
#define FOUR_INDEXED(i) TWO_INDEXED(i), TWO_INDEXED(i + 2)
#define EIGHT_INDEXED(i) FOUR_INDEXED(i), FOUR_INDEXED(i + 4)

/* p[index[i]] in each lane i. Zen's own gather instruction is slower than this. So is a loop over
 * the lanes, of which gcc makes one chain of insertions. */
INLINE vec load_indexed(const real *p, const int32_t *index) {
#if LANES == 2
    return (vec){TWO_INDEXED(0)};
#elif LANES == 4
    return (vec){FOUR_INDEXED(0)};
#elif LANES == 8
    return (vec){EIGHT_INDEXED(0)};
#else
    return (vec){EIGHT_INDEXED(0), EIGHT_INDEXED(8)};
#endif
}

/* In gather, scatter and segment_sum, lane i has the field p + i * apart and entry i * next
 * of the tables. The first `count` lanes exist. */

INLINE vec gather(const real *p, int64_t apart, const int32_t *index, int next, int64_t count) {
    if (next && count >= LANES) return load_indexed(p, index);
    vec x = {0};
    for (int i = 0; i < LANES && i < count; i++) x[i] = p[i * apart + index[i * next]];
    return x;
}

/* gather, for indices that never decrease. Those within one vector's span take a single load. */
INLINE vec gather_ascending(const real *p, int64_t apart, const int32_t *index, int64_t count) {
#if defined(__AVX2__) && !defined(__clang__)
    typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4)));
    if (count >= LANES && index[LANES - 1] - index[0] < LANES) {
        const vec span = load_part(p + index[0], index[LANES - 1] - index[0] + 1);
        const integers lanes = *(const integers *)index - index[0];
        return __builtin_shuffle(span, __builtin_convertvector(lanes, bits));
    }
#endif
    return gather(p, apart, index, 1, count);
}

/* A negative target is skipped. */
INLINE void scatter(real *p, int64_t apart, const int32_t *targets, int next, int64_t count,
                    vec x) {
    for (int i = 0; i < LANES && i < count; i++)
        if (targets[i * next] >= 0) p[i * apart + targets[i * next]] = x[i];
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

/* The sums of consecutive segments of up to `longest` terms, a term of each lane's at a time. */
INLINE vec sum_abreast(const real *p, const int32_t *starts, const int32_t *indices, int longest) {
    vec lengths = {0}, sums = {0}, x = {0};
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) lengths[i] = starts[i + 1] - starts[i];
    for (int k = 0; k < longest; k++) {
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) x[i] = p[indices[starts[i] + k]];
        sums += choose(is_lt(splat(k), lengths), x, splat(0));
    }
    return sums;
}

/* The values of segment_sum's `weighted`: entry j weighs 1, weights[j] or weights[order[j]]. */
enum { UNWEIGHTED, WEIGHTS_IN_ORDER, WEIGHTS_BY_TABLE };

/* Each lane's weighted sum of p[indices[j]], for j from its start to its end.
 *
 * A mesh's rows are short and unequal, and a loop over each would mispredict its end. So where the
 * lanes' segments are consecutive, all their terms are loaded at once, and each is one masked load.
 * Those wait for the terms' stores, so segments of about one length are summed abreast instead.
 */
INLINE vec segment_sum(const real *p, int64_t apart, const int32_t *starts, const int32_t *ends,
                       int next, int64_t count, const int32_t *indices, const real *weights,
                       int weighted, const int32_t *order) {
    enum { MOST = 32 * LANES, PADDING = 16 }; /* the tables have PADDING spare entries */
    if (next && count >= LANES && ends == starts + 1 && weighted == UNWEIGHTED) {
        int longest = 0;
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            longest = ends[i] - starts[i] > longest ? ends[i] - starts[i] : longest;
        if (longest <= PADDING && longest * LANES <= 2 * (ends[LANES - 1] - starts[0]))
            return sum_abreast(p, starts, indices, longest);
    }
    if (next && count >= LANES && ends == starts + 1 && ends[LANES - 1] - starts[0] <= MOST) {
        const int64_t first = starts[0], last = ends[LANES - 1];
        real terms[MOST + LANES];
        vec rows[LANES];
        for (int64_t j = first; j < last; j += LANES) {
            vec x = load_indexed(p, indices + j);
            if (weighted == WEIGHTS_IN_ORDER) x *= load_only(weights, 1, j, 0, last);
            if (weighted == WEIGHTS_BY_TABLE) x *= load_indexed(weights, order + j);
            store(terms + j - first, x);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) {
            rows[i] = load_only(terms - first, 1, starts[i], 0, ends[i]);
            for (int64_t j = starts[i] + LANES; j < ends[i]; j += LANES)
                rows[i] += load_only(terms - first, 1, j, 0, ends[i]);
        }
        return lane_sums(rows);
    }
    real sums[LANES] = {0};
    for (int i = 0; i < LANES && i < count; i++)
        for (int64_t j = starts[i * next]; j < ends[i * next]; j++) {
            real term = p[i * apart + indices[j]];
            if (weighted == WEIGHTS_IN_ORDER) term *= weights[j];
            if (weighted == WEIGHTS_BY_TABLE) term *= weights[order[j]];
            sums[i] += term;
        }
    return load(sums);
}

/* The rows of a slice, as in ir/slices.py. */
enum { SLICE_HEIGHT = 16 };

/* For each row of the vector at y, the sum of its entries beyond its slice's `width` columns.
 * `indices` and `weights`, which may be null, point just past those columns. */
static __attribute__((noinline)) vec sum_tails(const real *p, int64_t y, const int32_t *starts,
                                               int64_t width, const int32_t *indices,
                                               const real *weights) {
    vec sums = {0};
    int64_t first = 0;
    for (int64_t row = y - y % SLICE_HEIGHT; row < y + LANES; row++) {
        const int64_t end = first + starts[row + 1] - starts[row] - width;
        if (end <= first) continue;
        if (row >= y) {
            vec sum = {0};
            for (int64_t j = first; j < end; j += LANES) {
                vec x = load_indexed(p, indices + j);
                if (weights) x *= load_only(weights, 1, j, 0, end);
                sum += choose(lanes_between(j, 0, end), x, splat(0));
            }
            sums[row - y] = lane_sum(sum);
        }
        first = end;
    }
    return sums;
}

/* segment_sum for the rows of the vector at y, of a CSR pattern that lies in slices. */
INLINE vec sliced_sum(const real *p, int64_t y, const int32_t *starts, const int32_t *slices,
                      const int32_t *indices, const real *weights, int weighted) {
    typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4)));
    const integers counts = *(const integers *)(starts + y + 1) - *(const integers *)(starts + y);
    const vec lengths = __builtin_convertvector(counts, vec);
    const int32_t *slice = slices + 2 * ((uint64_t)y / SLICE_HEIGHT);
    const int64_t first = (int64_t)slice[0] * SLICE_HEIGHT, width = slice[1];
    const int64_t end = first + width * SLICE_HEIGHT;

    vec sums = {0}, column = {0};
    for (int64_t j = first + (uint64_t)y % SLICE_HEIGHT; !all_set(is_ge(column, lengths));
         j += SLICE_HEIGHT) {
        if (__builtin_expect(j >= end, 0))
            return sums + sum_tails(p, y, starts, width, indices + end, weighted ? weights + end : 0);
        vec x = load_indexed(p, indices + j);
        if (weighted) x *= load(weights + j);
        sums += choose(is_lt(column, lengths), x, splat(0));
        column += 1;
    }
    return sums;
}
