/* What generated C stands on: loops over the vectors of a row of NY cells. */
#pragma once
#include "cells.h"
#include "part.h"

/* For states, which are slices of the tape and so come from memory. */
INLINE void prefetch(const real *p) { __builtin_prefetch(p + 3072 / REAL_BYTES); }

/* Runs the last argument, the code of one vector at `y`, over the columns of `part` in a row.
 *
 * If the row is `interior`, the vectors from `start` to `stop` need no masks, and run a copy of the
 * code in which EDGE is 0. All others run a copy in which it is 1.
 */
#define FOR_EACH_VECTOR(interior, start, stop, ...)                                   \
    for (int64_t y = part.first_column; y < part.end_column && y < NY; y += LANES)    \
        if ((interior) && ((start == 0 && stop == NY && NY % LANES == 0) ||           \
                           __builtin_expect(y >= start && y + LANES <= stop, 1))) {   \
            enum { EDGE = 0 };                                                        \
            __VA_ARGS__                                                               \
        } else {                                                                      \
            enum { EDGE = 1 };                                                        \
            __VA_ARGS__                                                               \
        }

/* The same with the first and last vectors peeled off, so that their masks are constants. */
#define FOR_EACH_VECTOR_PEELED(interior, start, stop, ...)                            \
    enum { LAST = (NY - 1) / LANES * LANES };                                         \
    if (start > LANES || stop < LAST || NY < 3 * LANES) {                             \
        FOR_EACH_VECTOR(interior, start, stop, __VA_ARGS__)                           \
    } else if (interior) {                                                            \
        enum { FROM = start ? LANES : 0, TO = stop < LAST + LANES ? LAST : NY };      \
        if (FROM > 0 && part.first_column == 0 && part.end_column > 0) {              \
            enum { EDGE = 1, y = 0 };                                                 \
            __VA_ARGS__                                                               \
        }                                                                             \
        const int64_t end = part.end_column < TO ? part.end_column : TO;              \
        for (int64_t y = part.first_column ?: FROM; y < end; y += LANES) {            \
            enum { EDGE = 0 };                                                        \
            __VA_ARGS__                                                               \
        }                                                                             \
        if (TO == (int)LAST && part.first_column <= LAST && part.end_column > LAST) { \
            enum { EDGE = 1, y = LAST };                                              \
            __VA_ARGS__                                                               \
        }                                                                             \
    } else {                                                                          \
        FOR_EACH_VECTOR(0, 0, 0, __VA_ARGS__)                                         \
    }
