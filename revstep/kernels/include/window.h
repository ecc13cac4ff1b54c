/* A sliding window over a row that a stencil reads at several offsets, for generated C.
 *
 * Nearly every unaligned vector of 64 bytes straddles two cache lines, and costs two loads. So in
 * the middle loop of FOR_EACH_VECTOR_PEELED only the highest offset is loaded. The others are
 * shuffled out of that vector and the one before it. It reads no cell that plain loads would not.
 */
#pragma once
#include "simd.h"

/* Narrower vectors straddle lines less often, and AVX has no single shuffle across its halves. */
#ifndef USES_WINDOWS
#define USES_WINDOWS (VECTOR_BYTES == 64)
#endif

#define SLIDES(row) (USES_WINDOWS && !RIM && row##_HIGH - row##_LOW <= LANES)

/* A row that does not slide can have an n that WINDOW would not compile. */
#define WINDOW_IF_SLIDES(row, a, b, n) WINDOW(a, b, (SLIDES(row) ? (n) : 0))

/* Among a row's variables. The last lanes get the cells before the first leading vector. */
#define OPEN_WINDOW(row, low, high)                                                   \
    enum { row##_LOW = low, row##_HIGH = high };                                      \
    vec row##_trail = {0}, row##_lead = {0};                                          \
    if (SLIDES(row) && middle_start < middle_end) {                                   \
        const vec lowest = load(row + (low) + middle_start);                          \
        row##_lead = WINDOW_IF_SLIDES(row, lowest, lowest, (high) - (low));           \
    }

/* Before the code of each vector. */
#define SLIDE_WINDOW(row)                                                             \
    if (SLIDES(row) && !EDGE) {                                                       \
        row##_trail = row##_lead;                                                     \
        row##_lead = load(row + row##_HIGH + y);                                      \
    }

/* The vector at row + offset + y, which is not at an edge. */
#define IN_WINDOW(row, offset)                                                                   \
    (SLIDES(row) ? WINDOW_IF_SLIDES(row, row##_trail, row##_lead, LANES - row##_HIGH + (offset)) \
                 : load(row + (offset) + y))
