/* Cumulative sums, for generated C. They are macros, as the field may have any dtype.
 *
 * Cell y of a row starts a line of `count` terms, which is at stride * y and has them `apart`. The
 * terms are added in order, in the type S, so the sums round as PyTorch's do on a CPU.
 */
#pragma once

/* The lines from y on, `width` at a time, as long as there are so many before `end`. */
#define CUMSUM_LINES(width, S, to, from, stride, y, end, apart, count)                             \
    for (; y + width <= end; y += width) {                                                         \
        S sums[width] = {0};                                                                       \
        for (int64_t k = 0; k < count; k++) {                                                      \
            const int64_t at = stride * y + k * (apart);                                           \
            _Pragma("GCC unroll 16") for (int i = 0; i < width; i++)                               \
                sums[i] += (from)[at + stride * i];                                                \
            _Pragma("GCC unroll 16") for (int i = 0; i < width; i++)                               \
                (to)[at + stride * i] = sums[i];                                                   \
        }                                                                                          \
    }

/* The lines that start in the columns of `part`. Neighbours in memory fill whole cache lines, and
 * any four hide the latency of an addition. */
#define CUMSUM(S, to, from, stride, apart, count)                                                  \
    {                                                                                              \
        const int64_t end = part.end_column < NY ? part.end_column : NY;                           \
        int64_t y = part.first_column;                                                             \
        if (stride == 1) CUMSUM_LINES(16, S, to, from, stride, y, end, apart, count)               \
        CUMSUM_LINES(4, S, to, from, stride, y, end, apart, count)                                 \
        CUMSUM_LINES(1, S, to, from, stride, y, end, apart, count)                                 \
    }
