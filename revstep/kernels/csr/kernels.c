/* The CSR gather and its weights' gradient on a CPU; runs.py lays the rows out.
 *
 * Built per variant: REAL_BYTES, INDEX_BYTES, WEIGHTED, and ORDERED (weights are read through
 * `order`). Every loop adds a piece's entries in their own order, so the bits of a gather depend on
 * neither the threads, the runs nor the batch's layout.
 */
#include <stdbool.h>
#include <stddef.h>
#include "simd.h"
#include "threads.h"

#if INDEX_BYTES == 8
typedef int64_t position;
#else
typedef int32_t position;
#endif

/* Mirrored in runs.py. */
enum { RAGGED = -1, SCATTERED = -1, GROUP = 8 };

/* Asking this far ahead for indices and weights takes a tenth off the time. */
#define PREFETCH_ENTRIES 512

#define UNROLLED _Pragma("GCC unroll 16")

/* Batch entries that share one reading of the indices when each has an x of its own. */
#define PLANES 4
/* Vectors in flight when the batch is innermost. */
#define VECTORS 4

/* The structures are mirrored in c_gather.py and runs.py. A batch is [outer, inner, last]. */
typedef struct {
    real *data;
    int64_t outer, inner, last; /* strides */
} Batch;

typedef struct {
    int64_t piece, count, entry, length, target;
} Run;

typedef struct {
    int64_t outer, inner, window_count, streaming;
    const Run *runs;
    const int64_t (*windows)[2];
    const position *offsets, *targets, *indices;
    const real *weights; /* NULL on the levels that add partial sums */
    const position *order;
    Batch x, y, partials;
} Gather;

typedef struct {
    int64_t outer, inner, entries;
    const position *rows, *indices;
    real *out;
    Batch g, x;
} Products;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* The batch from one of its entries on. */
INLINE Batch from_entry(Batch b, int64_t outer, int64_t inner) {
    b.data += outer * b.outer + inner * b.inner;
    return b;
}

/* How a run is summed. Each field that matters is a constant where these are inlined. */
typedef struct {
    int planes;     /* batch entries at once, or 0 to run vectors along the batch */
    int64_t length; /* of each piece, or RAGGED */
    bool weighted;
} Loop;

/* Entries first, first + step, ... */
typedef struct {
    int64_t first, step, count;
} Piece;

INLINE real weight(const Gather *s, int64_t j) { return s->weights[ORDERED ? s->order[j] : j]; }

INLINE const real *source(const Gather *s, int64_t j) {
    return s->x.data + s->indices[j] * s->x.last;
}

INLINE Batch row(Batch b, int64_t i) {
    b.data += i * b.last;
    return b;
}

/* A row of y, or one of the partial sums. */
INLINE Batch destination(const Gather *s, int64_t target) {
    return __builtin_expect(target < 0, 0) ? row(s->partials, ~target) : row(s->y, target);
}

/* One piece, for `loop.planes` batch entries. */
INLINE void sum_planes(const Gather *s, Loop loop, Piece piece, Batch to) {
    real sums[PLANES] = {0};
    for (int64_t k = 0, j = piece.first; k < piece.count; k++, j += piece.step) {
        const real *x = source(s, j), w = loop.weighted ? weight(s, j) : 1;
        UNROLLED for (int b = 0; b < loop.planes; b++) sums[b] += w * x[b * s->x.inner];
    }
    UNROLLED for (int b = 0; b < loop.planes; b++) to.data[b * to.inner] = sums[b];
}

/* From batch entry b on: VECTORS whole vectors, or else one of `lanes` lanes. */
INLINE void sum_vectors(const Gather *s, Loop loop, Piece piece, real *to, int64_t b, bool whole,
                        int lanes) {
    const int count = whole ? VECTORS : 1;
    vec sums[VECTORS] = {0};
    for (int64_t k = 0, j = piece.first; k < piece.count; k++, j += piece.step) {
        const real *x = source(s, j) + b, w = loop.weighted ? weight(s, j) : 1;
        UNROLLED for (int v = 0; v < count; v++)
            sums[v] += w * (whole ? load(x + v * LANES) : load_part(x, lanes));
    }
    if (!whole) return store_part(to + b, sums[0], lanes);
    UNROLLED for (int v = 0; v < VECTORS; v++) store(to + b + v * LANES, sums[v]);
}

INLINE void sum_piece(const Gather *s, Loop loop, Piece piece, Batch to) {
    if (loop.planes) return sum_planes(s, loop, piece, to);
    int64_t b = 0;
    for (; b + VECTORS * LANES <= s->inner; b += VECTORS * LANES)
        sum_vectors(s, loop, piece, to.data, b, true, 0);
    for (; b < s->inner; b += LANES)
        sum_vectors(s, loop, piece, to.data, b, false, (int)least(LANES, s->inner - b));
}

/* A whole group, for one batch entry. Its independent sums hide the latency of loads and adds. */
INLINE void sum_group(const Gather *s, Loop loop, int64_t j, real sums[GROUP]) {
    UNROLLED for (int l = 0; l < GROUP; l++) sums[l] = 0;
    for (int64_t k = 0; k < loop.length; k++, j += GROUP) {
        __builtin_prefetch(s->indices + j + PREFETCH_ENTRIES);
        if (loop.weighted && !ORDERED) __builtin_prefetch(s->weights + j + PREFETCH_ENTRIES);
        UNROLLED for (int l = 0; l < GROUP; l++)
            sums[l] += (loop.weighted ? weight(s, j + l) : 1) * *source(s, j + l);
    }
}

/* Rows of one entry each, whose results are too many to stay in the cache. */
INLINE void stream_run(const Gather *s, Loop loop, Run run) {
    real *to = s->y.data + run.target;
    for (int64_t j = run.entry, end = j + run.count; j < end;)
        if ((uintptr_t)to % VECTOR_BYTES || j + LANES > end) {
            sum_planes(s, loop, (Piece){j++, 1, 1}, (Batch){to++});
        } else {
            vec terms = {0};
            UNROLLED for (int l = 0; l < LANES; l++, j++)
                terms[l] = (loop.weighted ? weight(s, j) : 1) * *source(s, j);
            stream(to, splat(0) + terms);
            to += LANES;
        }
}

INLINE void sum_run(const Gather *s, Loop loop, Run run) {
    int64_t entry = run.entry, p = run.piece;
    const int64_t end = p + run.count;
    if (loop.length == RAGGED) {
        for (; p < end; entry = s->offsets[++p])
            sum_piece(s, loop, (Piece){entry, 1, s->offsets[p + 1] - entry},
                      destination(s, s->targets ? s->targets[p] : p));
        return;
    }
    const bool scattered = run.target == SCATTERED;
    if (loop.planes == 1 && loop.length == 1 && !scattered && s->y.last == 1 && s->streaming)
        return stream_run(s, loop, run);
#define TO(p) (scattered ? destination(s, s->targets[p]) : row(s->y, run.target + (p) - run.piece))
    for (; p + GROUP <= end; p += GROUP, entry += GROUP * loop.length)
        if (loop.planes == 1) {
            real sums[GROUP];
            sum_group(s, loop, entry, sums);
            UNROLLED for (int l = 0; l < GROUP; l++) *TO(p + l).data = sums[l];
        } else {
            for (int l = 0; l < GROUP; l++)
                sum_piece(s, loop, (Piece){entry + l, GROUP, loop.length}, TO(p + l));
        }
    for (; p < end; p++, entry += loop.length)
        sum_piece(s, loop, (Piece){entry, 1, loop.length}, TO(p));
#undef TO
}

INLINE void sum_runs(const Gather *s, int planes, bool weighted, int64_t window) {
    for (int64_t r = s->windows[window][0]; r < s->windows[window][1]; r++) {
        const Run run = s->runs[r];
        if (run.length == RAGGED)
            sum_run(s, (Loop){planes, RAGGED, weighted}, run);
        else if (run.length == 1)
            sum_run(s, (Loop){planes, 1, weighted}, run);
        else
            sum_run(s, (Loop){planes, run.length, weighted}, run);
    }
}

/* `s` is a copy, which the compiler can keep in registers. */
#define WINDOW_FUNCTION(name, planes, weighted, ...)                       \
    static __attribute__((noinline)) void name(Gather s, int64_t window) { \
        __VA_ARGS__;                                                       \
        sum_runs(&s, planes, weighted, window);                            \
    }
WINDOW_FUNCTION(sum_along_batch, 0, WEIGHTED)
WINDOW_FUNCTION(sum_unit_strides, 1, WEIGHTED, s.x.last = s.y.last = 1)
WINDOW_FUNCTION(sum_one, 1, WEIGHTED && s.weights)
WINDOW_FUNCTION(sum_three, 3, WEIGHTED)
WINDOW_FUNCTION(sum_four, PLANES, WEIGHTED)

static void gather_work(const void *argument, int thread, int team) {
    const Gather *s = argument;
    /* A later level of a weighted gather has no weights, which only sum_one allows for. */
    const bool lacks_weights = WEIGHTED && !s->weights;
    const bool batch_innermost = s->x.inner == 1 && s->y.inner == 1 && s->partials.inner == 1;
    const bool along_batch = !lacks_weights && s->inner > PLANES && batch_innermost;
    const int64_t groups = along_batch ? 1 : (s->inner + PLANES - 1) / PLANES;
    const int64_t tasks = s->outer * groups * s->window_count;
    for (int64_t task = tasks * thread / team; task < tasks * (thread + 1) / team; task++) {
        const int64_t window = task % s->window_count, outer = task / s->window_count / groups;
        int64_t inner = task / s->window_count % groups * PLANES;
        const int64_t end = along_batch ? s->inner : least(inner + PLANES, s->inner);
        while (inner < end) {
            Gather part = *s;
            part.x = from_entry(s->x, outer, inner);
            part.y = from_entry(s->y, outer, inner);
            part.partials = from_entry(s->partials, outer, inner);
            const int64_t count = lacks_weights || end - inner == 2 ? 1 : end - inner;
            if (along_batch)
                sum_along_batch(part, window);
            else if (count == 4)
                sum_four(part, window);
            else if (count == 3)
                sum_three(part, window);
            else if (!lacks_weights && s->x.last == 1 && s->y.last == 1)
                sum_unit_strides(part, window);
            else
                sum_one(part, window);
            inner += count;
        }
    }
    stream_fence();
}

/* One level of a gather. */
void gather(int team, const Gather *s) { on_threads(team, gather_work, s); }

#if ORDERED

/* Adds the products of `planes` batch entries, or with 0 of a whole contiguous inner axis. */
INLINE void add_products(Products s, int planes, bool first, int64_t begin, int64_t end) {
    for (int64_t j = begin; j < end; j++) {
        const real *g = s.g.data + s.rows[j] * s.g.last, *x = s.x.data + s.indices[j] * s.x.last;
        real sum = first ? 0 : s.out[j];
        UNROLLED for (int b = 0; b < planes; b++) sum += g[b * s.g.inner] * x[b * s.x.inner];
        if (!planes) {
            vec sums = {0};
            int64_t b = 0;
            for (; b + LANES <= s.inner; b += LANES) sums = mul_add(load(g + b), load(x + b), sums);
            const int rest = (int)(s.inner - b);
            if (rest) sums = mul_add(load_part(g + b, rest), load_part(x + b, rest), sums);
            sum += lane_sum(sums);
        }
        s.out[j] = sum;
    }
}

static void products_work(const void *argument, int thread, int team) {
    const Products *s = argument;
    const int64_t begin = s->entries * thread / team, end = s->entries * (thread + 1) / team;
    const bool along_batch = s->inner > 1 && s->g.inner == 1 && s->x.inner == 1;
    for (int64_t outer = 0; outer < s->outer; outer++)
        for (int64_t inner = 0; inner < s->inner;) {
            Products part = *s;
            part.g = from_entry(s->g, outer, inner);
            part.x = from_entry(s->x, outer, inner);
            const bool first = outer == 0 && inner == 0;
            if (along_batch) {
                add_products(part, 0, first, begin, end);
                inner = s->inner;
            } else if (s->inner - inner >= PLANES) {
                add_products(part, PLANES, first, begin, end);
                inner += PLANES;
            } else {
                add_products(part, 1, first, begin, end);
                inner++;
            }
        }
}

/* The weights' gradient. */
void products(int team, const Products *s) { on_threads(team, products_work, s); }

#endif
