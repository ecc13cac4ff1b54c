/* What generated C stands on: loops over the vectors of a row of NY cells.
 *
 * Each runs its last argument, the code of one vector at `y`, over the columns of `part`. It makes
 * several copies of that code, in which two constants say what masks are needed. RIM is 0 if the
 * row is known to cross the interior, and EDGE is 0 if the vector is known to lie within the
 * interior's columns, from `start` to `stop`.
 */
#pragma once
#include "cells.h"
#include "part.h"
#include "window.h"

/* For slices of the tape, which come from memory. */
INLINE void prefetch(const real *p) { __builtin_prefetch(p + 3072 / REAL_BYTES); }
INLINE void prefetch_to_l2(const void *p) { __builtin_prefetch(p, 0, 2); }

#define IS_INSIDE(start, stop)                                                        \
    ((start == 0 && stop == NY && NY % LANES == 0) ||                                 \
     __builtin_expect(y >= start && y + LANES <= stop, 1))

/* Two copies: one for the interior, and one for all else. */
#define FOR_EACH_VECTOR(rim, start, stop, ...)                                        \
    for (int64_t y = part.first_column; y < part.end_column; y += LANES)              \
        if (!(rim) && IS_INSIDE(start, stop)) {                                       \
            enum { RIM = 0, EDGE = 0 };                                               \
            __VA_ARGS__                                                               \
        } else {                                                                      \
            enum { RIM = 1, EDGE = 1 };                                               \
            __VA_ARGS__                                                               \
        }

/* Holds the declarations of a row that depend on RIM. */
#define ROW_VARIABLES(...) __VA_ARGS__

/* The edge vectors from `from` to `to`, unrolled so that their masks are constants. */
#define PEELED(from, to, ...)                                                         \
    if (from < to) {                                                                  \
        _Pragma("GCC unroll 3") for (int64_t y = from; y < to; y += LANES)            \
            if (first <= y && y < end) {                                              \
                enum { EDGE = 1 };                                                    \
                __VA_ARGS__                                                           \
            }                                                                         \
    }

/* Copies for the first, the middle and the last vectors of the interior's rows, and two for the
 * rim. Those two also serve a row with too many vectors at its edges to peel, and a part of a row
 * in a stage that is usually given `whole_rows`. The middle is unrolled UNROLL times. */
#define FOR_EACH_VECTOR_PEELED(whole_rows, rim, start, stop, variables, ...)          \
    enum {                                                                            \
        FROM = (start + LANES - 1) / LANES * LANES,                                   \
        TO = stop / LANES * LANES > FROM ? stop / LANES * LANES : FROM,               \
        CAN_PEEL = FROM <= 2 * LANES && NY - TO <= 3 * LANES && FROM <= NY            \
    };                                                                                \
    const int is_cut = whole_rows && part.end_column - part.first_column < NY;        \
    const int64_t first = whole_rows ? 0 : part.first_column;                         \
    const int64_t end = whole_rows ? NY : part.end_column;                            \
    const int64_t middle_start = first > FROM ? first : FROM;                         \
    const int64_t middle_end = end < TO ? end : TO;                                   \
    if (CAN_PEEL && __builtin_expect(!is_cut && !(rim), 1)) {                         \
        enum { RIM = 0 };                                                             \
        variables                                                                     \
        PEELED(0, FROM, __VA_ARGS__)                                                  \
        _Pragma("GCC unroll UNROLL")                                                  \
        for (int64_t y = middle_start; y < middle_end; y += LANES) {                  \
            enum { EDGE = 0 };                                                        \
            __VA_ARGS__                                                               \
        }                                                                             \
        PEELED(TO, NY, __VA_ARGS__)                                                   \
    } else {                                                                          \
        enum { RIM = 1 };                                                             \
        variables                                                                     \
        for (int64_t y = part.first_column; y < part.end_column; y += LANES)          \
            if (IS_INSIDE(start, stop)) {                                             \
                enum { EDGE = 0 };                                                    \
                __VA_ARGS__                                                           \
            } else {                                                                  \
                enum { EDGE = 1 };                                                    \
                __VA_ARGS__                                                           \
            }                                                                         \
    }

/* A stage of several loops takes a row in chunks of CHUNK vectors, so that what one loop passes to
 * the next stays in cache. Within a chunk `part` is that chunk, and the vector at y is IN_CHUNK. */
enum { CHUNK = 16 };
#define IN_CHUNK ((uint64_t)(y - part.first_column) / LANES)

INLINE Part chunk_at(Part part, int64_t first) {
    const int64_t end = first + CHUNK * LANES;
    part.first_column = first;
    part.end_column = end < part.end_column ? end : part.end_column;
    return part;
}

#define FOR_EACH_CHUNK                                                                \
    for (Part whole = part, part = chunk_at(whole, whole.first_column);               \
         part.first_column < whole.end_column; part = chunk_at(whole, part.end_column))

/* One copy, for a loop that touches no field. */
#define FOR_EACH_VECTOR_ALIKE for (int64_t y = part.first_column; y < part.end_column; y += LANES)
