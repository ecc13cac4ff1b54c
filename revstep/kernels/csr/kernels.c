/* The CSR gather and its weights' gradient on a CPU; runs.py lays the rows out.
 *
 * Built per variant: REAL_BYTES, INDEX_BYTES, WEIGHTED, and ORDERED (weights are read through
 * `order`). Every loop adds a piece's entries in their own order, so the bits of a gather depend on
 * neither the threads, the runs nor the batch's layout.
 */
#include <stdbool.h>
#include <stddef.h>
#include <sys/mman.h>
#include "simd.h"
#include "threads.h"

#if INDEX_BYTES == 8
typedef int64_t position;
#else
typedef int32_t position;
#endif

enum { RAGGED = -1, SCATTERED = -1 };

/* Batch entries that share one reading of the indices when each has an x of its own. */
#define PLANES 4
/* Vectors in flight when the batch is innermost. */
#define VECTORS 4

/* The structures are mirrored in c_gather.py and runs.py. */
typedef struct {
    real *data;
    int64_t outer, inner, last; /* strides */
} Batch;

typedef struct {
    int64_t piece, count, entry, length, target;
} Run;

typedef struct {
    int64_t threads, outer, inner, rows, window_count;
    const Run *runs;
    const int64_t (*windows)[2];
    const position *offsets, *targets, *indices;
    const real *weights; /* NULL on the levels that add partial sums */
    const position *order;
    Batch x, y, partials;
} Gather;

typedef struct {
    int64_t threads, outer, inner, entries;
    const position *rows, *indices;
    real *out;
    Batch g, x;
} Products;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE Batch from(Batch b, int64_t outer, int64_t inner) {
    b.data += outer * b.outer + inner * b.inner;
    return b;
}

/* How a run is summed. Each field that matters is a constant where these are inlined. */
typedef struct {
    int planes;     /* batch entries at once, or 0 to run vectors along the batch */
    int64_t length; /* of each piece, or RAGGED */
    bool weighted;
} Loop;

INLINE real weight(const Gather *s, int64_t j) { return s->weights[ORDERED ? s->order[j] : j]; }

INLINE void sum_planes(const Gather *s, Loop loop, int64_t entry, int64_t length, Batch to) {
    real sums[PLANES] = {0};
    for (int64_t j = entry; j < entry + length; j++) {
        const real *x = s->x.data + s->indices[j] * s->x.last;
#pragma GCC unroll 4
        for (int b = 0; b < loop.planes; b++)
            sums[b] += loop.weighted ? weight(s, j) * x[b * s->x.inner] : x[b * s->x.inner];
    }
#pragma GCC unroll 4
    for (int b = 0; b < loop.planes; b++) to.data[b * to.inner] = sums[b];
}

/* `vectors` whole vectors from batch entry b on, or else one of `lanes` lanes. */
INLINE void sum_vectors(const Gather *s, Loop loop, int64_t entry, int64_t length, real *to,
                        int64_t b, int vectors, int lanes) {
    vec sums[VECTORS] = {0};
    for (int64_t j = entry; j < entry + length; j++) {
        const real *x = s->x.data + s->indices[j] * s->x.last + b;
#pragma GCC unroll 4
        for (int v = 0; v < (vectors ? vectors : 1); v++) {
            const vec term = vectors ? load(x + v * LANES) : load_part(x, lanes);
            sums[v] += loop.weighted ? weight(s, j) * term : term;
        }
    }
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) store(to + b + v * LANES, sums[v]);
    if (!vectors) store_part(to + b, sums[0], lanes);
}

INLINE void sum_piece(const Gather *s, Loop loop, int64_t entry, int64_t length, Batch to) {
    if (loop.planes) return sum_planes(s, loop, entry, length, to);
    int64_t b = 0;
    for (; b + VECTORS * LANES <= s->inner; b += VECTORS * LANES)
        sum_vectors(s, loop, entry, length, to.data, b, VECTORS, 0);
    for (; b < s->inner; b += LANES)
        sum_vectors(s, loop, entry, length, to.data, b, 0, (int)least(LANES, s->inner - b));
}

INLINE void sum_run(const Gather *s, Loop loop, Run run) {
    int64_t entry = run.entry;
    if (loop.length != RAGGED && run.target != SCATTERED) {
        Batch to = s->y;
        to.data += run.target * to.last;
        for (int64_t p = 0; p < run.count; p++, entry += loop.length, to.data += to.last)
            sum_piece(s, loop, entry, loop.length, to);
        return;
    }
    for (int64_t p = run.piece; p < run.piece + run.count; p++) {
        const int64_t length = loop.length == RAGGED ? s->offsets[p + 1] - entry : loop.length;
        const int64_t target = loop.length == RAGGED && !s->targets ? p : s->targets[p];
        Batch to = __builtin_expect(target < 0, 0) ? s->partials : s->y;
        to.data += (target < 0 ? ~target : target) * to.last;
        sum_piece(s, loop, entry, length, to);
        entry += length;
    }
}

INLINE void sum_runs(const Gather *s, int planes, bool weighted, int64_t window) {
    for (int64_t r = s->windows[window][0]; r < s->windows[window][1]; r++) {
        const Run run = s->runs[r];
        if (run.length == RAGGED)
            sum_run(s, (Loop){planes, RAGGED, weighted}, run);
        else if (run.length == 1)
            sum_run(s, (Loop){planes, 1, weighted}, run);
        else if (planes == 1 && run.length == 2)
            sum_run(s, (Loop){planes, 2, weighted}, run);
        else if (planes == 1 && run.length == 4)
            sum_run(s, (Loop){planes, 4, weighted}, run);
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

static void gather_work(const void *job, const void *unused, int thread, int team) {
    const Gather *s = job;
    const bool general = WEIGHTED && !s->weights;
    const bool along_batch = !general && s->inner > PLANES && s->x.inner == 1 && s->y.inner == 1 &&
                             s->partials.inner == 1;
    const int64_t groups = along_batch ? 1 : (s->inner + PLANES - 1) / PLANES;
    const int64_t tasks = s->outer * groups * s->window_count;
    for (int64_t task = tasks * thread / team; task < tasks * (thread + 1) / team; task++) {
        const int64_t window = task % s->window_count, outer = task / s->window_count / groups;
        int64_t inner = task / s->window_count % groups * PLANES;
        const int64_t end = along_batch ? s->inner : least(inner + PLANES, s->inner);
        while (inner < end) {
            Gather part = *s;
            part.x = from(s->x, outer, inner);
            part.y = from(s->y, outer, inner);
            part.partials = from(s->partials, outer, inner);
            const int64_t count = general || end - inner == 2 ? 1 : end - inner;
            if (along_batch)
                sum_along_batch(part, window);
            else if (count > 1)
                (count == 3 ? sum_three : sum_four)(part, window);
            else if (!general && s->x.last == 1 && s->y.last == 1)
                sum_unit_strides(part, window);
            else
                sum_one(part, window);
            inner += count;
        }
    }
}

/* malloc maps a block this large afresh on every call, and faulting it in by small pages takes
 * longer than the gather. */
static void prefer_huge_pages(void *start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    const uintptr_t page = 2 << 20, first = ((uintptr_t)start + page - 1) / page * page;
    if (bytes >= 32 << 20) madvise((void *)first, bytes - 2 * page, MADV_HUGEPAGE);
#endif
}

void gather(const Gather *s) {
    prefer_huge_pages(s->y.data, s->outer * s->inner * s->rows * REAL_BYTES);
    on_threads(s->threads, gather_work, s, NULL);
}

#if ORDERED

/* Adds the products of `planes` batch entries, or with 0 of a whole contiguous inner axis. */
INLINE void add_products(Products s, int planes, bool first, int64_t begin, int64_t end) {
    for (int64_t j = begin; j < end; j++) {
        const real *g = s.g.data + s.rows[j] * s.g.last, *x = s.x.data + s.indices[j] * s.x.last;
        real sum = first ? 0 : s.out[j];
#pragma GCC unroll 4
        for (int b = 0; b < planes; b++) sum += g[b * s.g.inner] * x[b * s.x.inner];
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

static void products_work(const void *job, const void *unused, int thread, int team) {
    const Products *s = job;
    const int64_t begin = s->entries * thread / team, end = s->entries * (thread + 1) / team;
    const bool along_batch = s->inner > 1 && s->g.inner == 1 && s->x.inner == 1;
    for (int64_t outer = 0; outer < s->outer; outer++)
        for (int64_t inner = 0, count; inner < s->inner; inner += count) {
            Products part = *s;
            part.g = from(s->g, outer, inner);
            part.x = from(s->x, outer, inner);
            count = along_batch ? s->inner : s->inner - inner >= PLANES ? PLANES : 1;
            if (along_batch)
                add_products(part, 0, !outer, begin, end);
            else if (count == PLANES)
                add_products(part, PLANES, !outer && !inner, begin, end);
            else
                add_products(part, 1, !outer && !inner, begin, end);
        }
}

void products(const Products *s) {
    prefer_huge_pages(s->out, s->entries * REAL_BYTES);
    on_threads(s->threads, products_work, s, NULL);
}

#endif
