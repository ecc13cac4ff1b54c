/* What generated C stands on: loops over rows of NY cells, their threads, and the time loop.
 *
 * The generated file defines `step`, which calls its loops in turn.
 */
#include "cells.h"
#include "threads.h"

#define STAGE static __attribute__((noinline))

/* One row of a step table. step_table.py describes the columns. */
enum { CODE = 0, COLUMNS = 7 };
typedef int32_t Step[COLUMNS];

/* Mirrored by Binding.words. */
typedef struct {
    char *stack;
    int64_t stride, column;
    char *pair[2];
} Binding;

/* One pass with its arrays. Mirrored by CPass._job. */
typedef struct Job {
    void (*take_steps)(const struct Job *, const Step *, int64_t count, int thread, int team);
    int64_t depth, slabs, halo, rows_per_slab, stride; /* see `wavefront` */
    Binding arrays[];
} Job;

typedef struct {
    int64_t first_row, end_row, first_column, end_column;
} Part;

INLINE void *array_at(const Binding *b, const Step at) {
    const int64_t place = at[b->column];
    return place >= 0 ? b->stack + place * b->stride : b->pair[~place];
}

/* A thread's rows, or its columns if the rows are too few to share evenly. */
static Part thread_part(int64_t rows, int64_t ny, int by_rows, int thread, int team) {
    const int64_t vectors = (ny + LANES - 1) / LANES;
    if (by_rows || rows >= 4 * team || rows % team == 0)
        return (Part){rows * thread / team, rows * (thread + 1) / team, 0, ny};
    return (Part){0, rows, vectors * thread / team * LANES, vectors * (thread + 1) / team * LANES};
}

/* States are slices of the tape, and so come from memory. */
INLINE void prefetch(const real *p) { __builtin_prefetch(p + 3072 / REAL_BYTES); }

/* Runs the cells' code over a row. It is plain from `start` to `stop`, if the row is `plain`. */
#define FOR_EACH_VECTOR(plain, start, stop, ...)                                         \
    for (int64_t y = part.first_column; y < part.end_column && y < NY; y += LANES)   \
        if ((plain) && ((start == 0 && stop == NY && NY % LANES == 0) ||             \
                        __builtin_expect(y >= start && y + LANES <= stop, 1))) {     \
            enum { EDGE = 0 };                                                       \
            __VA_ARGS__                                                              \
        } else {                                                                     \
            enum { EDGE = 1 };                                                       \
            __VA_ARGS__                                                              \
        }

/* The same with the first and last vectors apart, where their masks are constants. */
#define FOR_EACH_VECTOR_PEELED(plain, start, stop, ...)                                   \
    enum { LAST = (NY - 1) / LANES * LANES };                                        \
    if (start > LANES || stop < LAST || NY < 3 * LANES) {                            \
        FOR_EACH_VECTOR(plain, start, stop, __VA_ARGS__)                                 \
    } else if (plain) {                                                              \
        enum { FROM = start ? LANES : 0, TO = stop < LAST + LANES ? LAST : NY };     \
        if (FROM > 0 && part.first_column == 0 && part.end_column > 0) {             \
            enum { EDGE = 1, y = 0 };                                                \
            __VA_ARGS__                                                              \
        }                                                                            \
        const int64_t end = part.end_column < TO ? part.end_column : TO;             \
        for (int64_t y = part.first_column ?: FROM; y < end; y += LANES) {           \
            enum { EDGE = 0 };                                                       \
            __VA_ARGS__                                                              \
        }                                                                            \
        if (TO == (int)LAST && part.first_column <= LAST && part.end_column > LAST) { \
            enum { EDGE = 1, y = LAST };                                             \
            __VA_ARGS__                                                              \
        }                                                                            \
    } else {                                                                         \
        FOR_EACH_VECTOR(0, 0, 0, __VA_ARGS__)                                            \
    }

static void barrier(int team) {
    if (team > 1) {
#pragma omp barrier
    }
}

/* Takes each loop's share, or `only` those cells. */
static void step(const Job *job, const Step at, int thread, int team, const Part *only);

static void slabs(const Job *job, const Step at, int64_t first, int64_t end) {
    const Part part = {first * job->rows_per_slab, end * job->rows_per_slab, 0, INT32_MAX};
    if (first < end) step(job, at, 0, 1, &part);
}

/* Several steps of a single loop, whose slabs along the first axis read no further than `halo`.
 *
 * A thread sweeps its strip once, `stride` slabs at a time, with each step a halo behind the one
 * before, so the state stays in cache. That leaves a wedge at each end, which is filled next. Every
 * cell is computed once, and in the order of the steps.
 */
static void wavefront(const Job *job, const Step *at, int64_t depth, int thread, int team) {
    const int64_t first = job->slabs * thread / team, end = job->slabs * (thread + 1) / team;
    for (int64_t front = first; front < end; front += job->stride)
        for (int64_t level = 0, lag = 0; level < depth; level++, lag += job->halo) {
            const int64_t stop = front + job->stride < end ? front + job->stride : end;
            slabs(job, at[level], front - lag > first + lag ? front - lag : first + lag, stop - lag);
        }
    barrier(team);
    for (int64_t level = 1; level < depth; level++) {
        slabs(job, at[level], end - level * job->halo, end);
        slabs(job, at[level], end % job->slabs, end % job->slabs + level * job->halo);
    }
}

/* Consecutive rows of this file's own code. */
void take_steps(const Job *job, const Step *at, int64_t count, int thread, int team) {
    for (int64_t i = 0; i < count; i += job->depth) {
        const int64_t depth = count - i < job->depth ? count - i : job->depth;
        if (job->depth == 1)
            step(job, at[i], thread, team, 0);
        else
            wavefront(job, at + i, depth, thread, team);
        barrier(team);
    }
}

/* A sum of gradients, and where accumulators.py has it flushed to. */
typedef struct {
    real *narrow;
    double *wide;
    int64_t size;
} Sum;

/* Mirrored by CPass.execute. */
typedef struct {
    const Step *rows;
    int64_t count;
    const int64_t *stops; /* the rows before which to flush, and then `count` */
    int64_t sum_count;
    Sum sums[];
} StepTable;

static void flush(const StepTable *table, int thread, int team) {
    for (const Sum *sum = table->sums; sum < table->sums + table->sum_count; sum++)
        for (int64_t i = sum->size * thread / team; i < sum->size * (thread + 1) / team; i++) {
            sum->wide[i] += sum->narrow[i];
            sum->narrow[i] = 0;
        }
    barrier(team);
}

static void time_loop(const void *argument, const void *jobs_by_code, int thread, int team) {
    const StepTable *table = argument;
    const int64_t *stop = table->stops;
    for (int64_t first = 0, end = 0; first < table->count; first = end) {
        if (first == *stop) {
            flush(table, thread, team);
            stop++;
        }
        const int32_t code = table->rows[first][CODE];
        while (end < *stop && table->rows[end][CODE] == code) end++;
        const Job *job = ((const Job *const *)jobs_by_code)[code];
        job->take_steps(job, table->rows + first, end - first, thread, team);
    }
    stream_fence();
}

/* Runs a step table. The jobs may be those of other generated files. */
void run(int threads, const StepTable *table, const Job *const *jobs_by_code) {
    on_threads(threads, time_loop, table, jobs_by_code);
}
