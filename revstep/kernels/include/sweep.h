/* Runs a periodic stencil of halo 1 over many steps: the time loop, the threads and the row ends.
 *
 * A stencil reads its own cell and the next along each axis. What it needs from the previous
 * cells (a flux, say) they hand on through from_above and from_left, so nothing is computed twice
 * and a row can be updated in place.
 *
 * Steps go in blocks of `depth`. A strip of rows takes a whole block in one wavefront: level l,
 * the block's l-th step, works one row behind level l - 1, so the few rows in flight stay in the
 * nearest caches and the state crosses the memory bus once per block. A strip recomputes the
 * ghost rows it needs of its neighbours' (depth - l above, one fewer below), so threads meet once
 * per block. Each cell sees the same arithmetic whatever the strips and the depth.
 */
#include <stdbool.h>
#include <stddef.h>
#include "simd.h"
#include "threads.h"

/* One row of schedule.py's Runs. */
enum { SKIP, RECORD, REVERSE };
typedef struct {
    int64_t kind, start, count, slot;
} Run;

/* Mirrored by _Sweep in sweep.py. */
typedef struct {
    int64_t batch, nx, ny, steps;
    int64_t threads, strips, depth;
    int64_t pitch;        /* reals from one scratch row to the next */
    int64_t scratch_rows; /* per thread: depth in flight, then the carries of each level */
    const real *source;   /* [batch, nx, ny], read only */
    real *result, *spare; /* the same shape; blocks alternate so that the last writes result */
    real *scratch;
    const Run *runs; /* for a kernel that follows a checkpoint schedule */
    int64_t run_count;
} Sweep;

/* One row of one step. */
typedef struct {
    int64_t step, entry;   /* step within the run; batch entry */
    int64_t x, x_next;     /* this row and the next, wrapped */
    bool owned;            /* false for a ghost row, which must leave no trace beyond `out` */
    const real *in, *in_next;
    real *out;             /* may be `in` */
    real *carry;           /* this level's rows for from_above, `pitch` apart */
} Row;

typedef void RowFunction(const Sweep *, const void *model, const Row *);

/* A row is visited as its SEAM (the last cell in every lane, storing nothing, so that from_left
 * has the periodic neighbour of cell 0), then WHOLE vectors, then a LAST one of 1 to LANES cells.
 * The kind is a constant wherever these are inlined. */
typedef struct {
    enum { SEAM, WHOLE, LAST } kind;
    int64_t y;
    int count;
} Cells;

#define EACH_VECTOR(ny, body, ...)                                          \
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

INLINE void sweep_strip(const Sweep *s, const void *model, RowFunction update, int64_t task,
                        int64_t step, int64_t depth, const real *from, real *to, real *scratch) {
    const int64_t nx = s->nx, ny = s->ny, entry = task / s->strips, strip = task % s->strips;
    const int64_t begin = nx * strip / s->strips, end = nx * (strip + 1) / s->strips;
    const int64_t carry_size = (s->scratch_rows / s->depth - 1) * s->pitch;
    real *const carries = scratch + s->depth * s->pitch;
    from += entry * nx * ny;
    to += entry * nx * ny;

    int64_t front_slot = 0;
    for (int64_t front = begin - depth; front < end + depth - 1; front++) {
        int64_t slot = front_slot, x_next = wrap(front + 1, nx);
        const real *in_next = from + x_next * ny;
        /* A level's first row only primes its carries: its output is never read. */
        for (int64_t level = 0; level < depth && front - level >= begin - depth + level; level++) {
            const int64_t x = (x_next ? x_next : nx) - 1;
            const bool owned = front - level >= begin && front - level < end;
            real *const in_flight = scratch + slot * s->pitch;
            const Row row = {
                .step = step + level, .entry = entry, .x = x, .x_next = x_next, .owned = owned,
                .in = level ? in_flight : from + x * ny, .in_next = in_next,
                .out = owned && level == depth - 1 ? to + x * ny : in_flight,
                .carry = carries + level * carry_size,
            };
            update(s, model, &row);
            in_next = in_flight;
            x_next = x;
            slot = (slot ? slot : depth) - 1;
        }
        front_slot = front_slot + 1 < depth ? front_slot + 1 : 0;
    }
}

INLINE void sweep_blocks(const Sweep *s, const void *model, RowFunction update, int thread,
                         int team) {
    const int64_t tasks = s->batch * s->strips;
    real *const scratch = s->scratch + thread * s->scratch_rows * s->pitch;
    const real *from = s->source;
    for (int64_t step = 0; step < s->steps; step += s->depth) {
        const int64_t left = s->steps - step;
        real *const to = (left - 1) / s->depth % 2 ? s->spare : s->result;
        for (int64_t task = tasks * thread / team; task < tasks * (thread + 1) / team; task++)
            sweep_strip(s, model, update, task, step, left < s->depth ? left : s->depth, from, to,
                        scratch);
        from = to;
        if (team > 1 && s->strips > 1) {
#pragma omp barrier
        }
    }
    stream_fence();
}
