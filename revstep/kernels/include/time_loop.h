/* The native time loop, which runs a step table for hand-written and generated kernels alike.
 *
 * It hands each stretch of rows with one code to that code's job, and flushes the gradients' sums
 * between stretches. The structures are mirrored in c/routine.py and step_table.py.
 */
#pragma once
#include "simd.h"
#include "threads.h"

/* One row of a step table. step_table.py describes the columns. */
enum { CODE, TIME, OUTPUT, SOURCE, TARGET, BEFORE, AFTER, COLUMNS };
enum { FORWARD, REVERSE };
typedef int32_t Step[COLUMNS];

/* An array of a step: the slot of `stack`, or buffer of `pair`, that the row's `column` names. */
typedef struct {
    char *stack;
    int64_t stride, column;
    char *pair[2];
} Binding;

/* A routine with its arrays.
 *
 * Every thread calls `take_steps`, for `count` consecutive rows. It ends with a barrier, unless no
 * job of the table has a thread touch the cells of another.
 */
typedef struct Job {
    void (*take_steps)(const struct Job *, const Step *rows, int64_t count, int thread, int team);
    const void *plan; /* how the routine divides its work, in a structure of its own */
    Barrier *barrier;
    const Binding *condition; /* if not null, the table ends once a step leaves its bytes all 0 */
    Binding arrays[];
} Job;

/* A float32 sum of gradients, and the float64 total that it is flushed to. */
typedef struct {
    float *recent;
    double *total;
    int64_t size;
} Accumulator;

typedef struct {
    int64_t first, end; /* the rows to take in this call: all, if there are flushes */
    const Step *rows;
    const Job *const *jobs; /* by code; they may be those of other libraries */
    const int64_t *stops;   /* the rows before which to flush, and then the count of rows */
    const Accumulator *accumulators;
    int64_t accumulator_count;
} StepTable;

/* For a row whose location is known to be a slot. */
INLINE void *slot_at(const Binding *binding, const Step at) {
    return binding->stack + at[binding->column] * binding->stride;
}

INLINE void *array_at(const Binding *binding, const Step at) {
    const int64_t location = at[binding->column];
    if (location < 0) return binding->pair[-1 - location];
    return slot_at(binding, at);
}

static void flush(const StepTable *table, Barrier *state, int thread, int team) {
    barrier(state, team);
    for (int64_t n = 0; n < table->accumulator_count; n++) {
        const Accumulator sum = table->accumulators[n];
        const int64_t end = sum.size * (thread + 1) / team;
        for (int64_t i = sum.size * thread / team; i < end; i++) {
            sum.total[i] += sum.recent[i];
            sum.recent[i] = 0;
        }
    }
    barrier(state, team);
}

/* Takes steps one at a time, and says whether the job's condition held after them all. Each step
 * has an entry of its own, so no thread can overwrite one that another has yet to read. */
static int take_steps_while(const Job *job, const Step *rows, int64_t count, int thread, int team) {
    for (int64_t n = 0; n < count; n++) {
        job->take_steps(job, rows + n, 1, thread, team);
        const char *cells = slot_at(job->condition, rows[n]);
        char holds = 0;
        for (int64_t i = 0; i < job->condition->stride; i++) holds |= cells[i];
        if (!holds) return 0;
    }
    return 1;
}

static void time_loop(const void *argument, int thread, int team) {
    const StepTable *table = argument;
    const int64_t *stop = table->stops;
    int goes_on = 1;
    for (int64_t first = table->first, end = first; first < table->end; first = end) {
        const int32_t code = table->rows[first][CODE];
        const Job *job = table->jobs[code];
        if (first == *stop) {
            flush(table, job->barrier, thread, team);
            stop++;
        }
        while (end < *stop && end < table->end && table->rows[end][CODE] == code) end++;
        if (!job->condition) /* a rounded tape's conversions also follow the last steps */
            job->take_steps(job, table->rows + first, end - first, thread, team);
        else if (goes_on)
            goes_on = take_steps_while(job, table->rows + first, end - first, thread, team);
        else
            break;
    }
    stream_fence();
}

void run_table(int team, const StepTable *table) { on_threads(team, time_loop, table); }
