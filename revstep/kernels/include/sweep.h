/* Takes many steps of a hand-written periodic stencil of halo 1, updating rows in place.
 *
 * A stencil reads its own cell and the next along each axis. What it needs from the previous
 * cells (a flux, say) they hand on through from_above and from_left, so nothing is computed twice
 * and a row can be updated in place.
 *
 * Steps go in blocks of `depth`. A strip of rows takes a whole block in one wavefront: level l,
 * the block's l-th step, works one row behind level l - 1, so the few rows in flight stay in the
 * nearest caches and the state crosses the memory bus once per block. A strip recomputes the
 * ghost rows it needs of its neighbours' (depth - l above, one fewer below), so there is one
 * barrier per block. Each cell sees the same arithmetic whatever the strips and the depth.
 *
 * The wavefront of grid.h keeps no carries, and writes every level to a whole grid. Under it, the
 * advection kernels are as fast up to 256 x 256, but take 1.5 to 1.7 times as long at 1024 x 1024.
 */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include "time_loop.h"

/* How a team shares the grids. Mirrored in advection/c_routines.py. */
typedef struct {
    int64_t batch, nx, ny;
    int64_t strips;  /* per batch entry */
    int64_t depth;   /* the most steps in a block */
    int64_t pitch;   /* reals from one scratch row to the next */
    int64_t carries; /* rows that a level hands on through from_above */
    real *scratch;   /* per thread: `depth` rows in flight, then the carries of each level */
} Sweep;

/* One row of the grid at one step. */
typedef struct {
    const int32_t *step; /* its row of the step table */
    bool in_flight;      /* `in` is in scratch, and was never written where the table has it */
    bool owned;          /* false for a ghost row, which must leave no trace beyond `out` */
    int64_t entry;       /* of the batch */
    int64_t x, x_next;   /* this row and the next, wrapped */
    const real *in, *in_next;
    real *out;   /* may be `in` */
    real *carry; /* this level's rows for from_above, `pitch` apart */
} Row;

/* Updates one row. `model` is whatever the kernel gave to `sweep`. */
typedef void RowFunction(const void *model, const Row *);

/* A row is visited as its SEAM (the last cell in every lane, storing nothing, so that from_left
 * has the periodic neighbour of cell 0), then WHOLE vectors, then a LAST one of 1 to LANES cells.
 * The kind is a constant wherever these are inlined. */
typedef struct {
    enum { SEAM, WHOLE, LAST } kind;
    int64_t y;
    int count;
} Cells;

#define FOR_ROW(ny, body, ...)                                              \
    do {                                                                    \
        int64_t y_ = 0;                                                     \
        body((Cells){SEAM, (ny) - 1, 1}, __VA_ARGS__);                      \
        for (; y_ + LANES < (ny); y_ += LANES)                              \
            body((Cells){WHOLE, y_, LANES}, __VA_ARGS__);                   \
        body((Cells){LAST, y_, (int)((ny) - y_)}, __VA_ARGS__);             \
    } while (0)

INLINE vec get(Cells at, const real *row) {
    if (at.kind == SEAM) return splat(row[at.y]);
    return at.kind == WHOLE ? load(row + at.y) : load_part(row + at.y, at.count);
}

/* The next cells along the row. `first` is row[0] as it was before any update in place. */
INLINE vec get_right(Cells at, const real *row, real first) {
    if (at.kind == SEAM) return splat(first);
    if (at.kind == WHOLE) return load(row + at.y + 1);
    return with_lane(load_part(row + at.y + 1, at.count - 1), at.count - 1, first);
}

INLINE void put(Cells at, real *row, vec x) {
    if (at.kind == WHOLE) store(row + at.y, x);
    if (at.kind == LAST) store_part(row + at.y, x, at.count);
}

/* Hands x to the next row and returns what the previous row handed to these cells. */
INLINE vec from_above(Cells at, real *carry, vec x) {
    if (at.kind == SEAM) return x;
    vec above = load(carry + at.y);
    store(carry + at.y, x);
    return above;
}

/* Hands x to the next cells of the row and returns what the previous ones handed on. */
INLINE vec from_left(vec *carry, vec x) {
    vec left = WINDOW(*carry, x, LANES - 1);
    *carry = x;
    return left;
}

INLINE int64_t wrap(int64_t x, int64_t n) {
    while (x < 0) x += n;
    while (x >= n) x -= n;
    return x;
}

/* `depth` steps of one task, which is a strip of one batch entry, from one array to another. */
INLINE void sweep_strip(const Sweep *s, RowFunction update, const void *model, const Step *rows,
                        int64_t depth, int64_t task, const real *from, real *to, real *scratch) {
    int64_t entry = task, begin = 0, end = s->nx;
    if (s->strips > 1) { /* the divisions would show on a tiny grid */
        const int64_t strip = task % s->strips;
        entry = task / s->strips;
        begin = s->nx * strip / s->strips;
        end = s->nx * (strip + 1) / s->strips;
    }
    const int64_t nx = s->nx, ny = s->ny;
    real *const carries = scratch + s->depth * s->pitch;
    from += entry * nx * ny;
    to += entry * nx * ny;

    int64_t front_slot = 0; /* the rows in flight are a ring */
    for (int64_t front = begin - depth; front < end + depth - 1; front++) {
        int64_t slot = front_slot, x_next = wrap(front + 1, nx);
        const real *in_next = from + x_next * ny;
        /* A level's first row only primes its carries: its output is never read. */
        for (int64_t level = 0; level < depth && front - level >= begin - depth + level; level++) {
            const int64_t x = (x_next ? x_next : nx) - 1;
            const bool owned = front - level >= begin && front - level < end;
            real *const in_flight = scratch + slot * s->pitch;
            const Row row = {
                .step = rows[level],
                .in_flight = level > 0,
                .owned = owned,
                .entry = entry,
                .x = x,
                .x_next = x_next,
                .in = level > 0 ? in_flight : from + x * ny,
                .in_next = in_next,
                .out = owned && level == depth - 1 ? to + x * ny : in_flight,
                .carry = carries + level * s->carries * s->pitch,
            };
            update(model, &row);
            in_next = in_flight;
            x_next = x;
            slot = (slot ? slot : depth) - 1;
        }
        front_slot = front_slot + 1 < depth ? front_slot + 1 : 0;
    }
}

/* How many of the next `most` rows can be one block: each reads what the one before it wrote, and
 * the last does not write over the first one's input, which neighbouring strips still read. */
INLINE int64_t block_depth(const Binding *input, const Binding *output, const Step *rows,
                           int64_t most) {
    int64_t depth = 1;
    while (depth < most && array_at(input, rows[depth]) == array_at(output, rows[depth - 1]))
        depth++;
    if (depth > 1 && array_at(input, rows[0]) == array_at(output, rows[depth - 1])) depth--;
    return depth;
}

/* The body of a job's `take_steps`, for a stencil that `update` takes from `input` to `output`. */
INLINE void sweep(const Job *job, const Sweep *s, RowFunction update, const void *model,
                  const Binding *input, const Binding *output, const Step *rows, int64_t count,
                  int thread, int team) {
    const int64_t tasks = s->batch * s->strips;
    const int64_t first_task = tasks * thread / team, end_task = tasks * (thread + 1) / team;
    real *const scratch = s->scratch + thread * s->depth * (1 + s->carries) * s->pitch;
    while (count > 0) {
        const int64_t depth = block_depth(input, output, rows, count < s->depth ? count : s->depth);
        const real *from = array_at(input, rows[0]);
        real *to = array_at(output, rows[depth - 1]);
        for (int64_t task = first_task; task < end_task; task++)
            sweep_strip(s, update, model, rows, depth, task, from, to, scratch);
        if (s->strips > 1) barrier(job->barrier, team);
        rows += depth;
        count -= depth;
    }
}
