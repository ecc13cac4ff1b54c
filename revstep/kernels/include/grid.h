/* What generated C stands on: loops over rows of NY cells, their threads, and the wavefront.
 *
 * The generated file defines `step`, which calls its stages in turn. This header makes of it the
 * `take_steps` of a job in time_loop.h.
 */
#pragma once
#include "cells.h"
#include "time_loop.h"

#define STAGE static __attribute__((noinline))

/* The cells of a stage that one call computes. */
typedef struct {
    int64_t first_row, end_row, first_column, end_column;
} Part;

/* A thread's columns of every row, in whole vectors. */
static Part thread_columns(int64_t rows, int64_t ny, int thread, int team) {
    const int64_t vectors = (ny + LANES - 1) / LANES;
    return (Part){0, rows, vectors * thread / team * LANES, vectors * (thread + 1) / team * LANES};
}

/* A thread's rows, or its columns if the rows are too few to share evenly. If `block` is set, it
 * takes whole blocks of so many rows, however few they are. */
static Part thread_part(int64_t rows, int64_t ny, int64_t block, int thread, int team) {
    if (block) {
        const int64_t blocks = rows / block;
        return (Part){blocks * thread / team * block, blocks * (thread + 1) / team * block, 0, ny};
    }
    if (rows >= 4 * team || rows % team == 0)
        return (Part){rows * thread / team, rows * (thread + 1) / team, 0, ny};
    return thread_columns(rows, ny, thread, team);
}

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

/* The step in the row `at`: this thread's part of each stage, or else `only` those cells. */
static void step(const Job *job, const Step at, int thread, int team, const Part *only);

/* A generated job's plan, mirrored in c/routine.py. A slab is one index of the first axis. */
typedef struct {
    int64_t depth; /* steps in a wavefront; at 1 there is none, and the rest is unused */
    int64_t slabs, rows_per_slab;
    int64_t halo;   /* in slabs: how far a cell reads the step before */
    int64_t stride; /* in slabs: how far the front moves at a time */
} Wavefront;

static void step_slabs(const Job *job, const Step at, int64_t first, int64_t end) {
    const Wavefront *plan = job->plan;
    const Part part = {first * plan->rows_per_slab, end * plan->rows_per_slab, 0, INT32_MAX};
    if (first < end) step(job, at, 0, 1, &part);
}

/* `depth` steps of a single stage.
 *
 * A thread sweeps its strip once, with each step a halo behind the one before, so the state stays
 * in cache. That leaves a wedge at each end, which is filled next. Every cell is computed once, and
 * in the order of the steps.
 */
static void wavefront(const Job *job, const Step *rows, int64_t depth, int thread, int team) {
    const Wavefront *plan = job->plan;
    const int64_t first = plan->slabs * thread / team, end = plan->slabs * (thread + 1) / team;
    for (int64_t front = first; front < end; front += plan->stride) {
        const int64_t stop = front + plan->stride < end ? front + plan->stride : end;
        for (int64_t level = 0; level < depth; level++) {
            const int64_t lag = level * plan->halo;
            const int64_t start = front - lag > first + lag ? front - lag : first + lag;
            step_slabs(job, rows[level], start, stop - lag);
        }
    }
    barrier(job->barrier, team);
    const int64_t next_strip = end % plan->slabs;
    for (int64_t level = 1; level < depth; level++) {
        step_slabs(job, rows[level], end - level * plan->halo, end);
        step_slabs(job, rows[level], next_strip, next_strip + level * plan->halo);
    }
}

void take_steps(const Job *job, const Step *rows, int64_t count, int thread, int team) {
    const int64_t depth = ((const Wavefront *)job->plan)->depth;
    for (int64_t i = 0; i < count; i += depth) {
        if (depth == 1)
            step(job, rows[i], thread, team, 0);
        else
            wavefront(job, rows + i, count - i < depth ? count - i : depth, thread, team);
        barrier(job->barrier, team);
    }
}
