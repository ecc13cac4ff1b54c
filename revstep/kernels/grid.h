/* What generated C stands on: a periodic grid of ROWS rows of NY cells, and its time loop.
 *
 * The generated file defines `step`, which calls its loops in turn. Each thread takes the same Part
 * of the grid in every loop.
 */
#include "threads.h"
#include "vector_math.h"

#define LOOP static __attribute__((noinline))

/* Mirrored by CPass.run and Binding. */
typedef struct {
    real *stack;
    int64_t first, delta, mask;
} Binding;

typedef struct {
    int64_t threads, steps;
    const real *scalars;
    real *scratch;
    Binding arrays[];
} Job;

typedef struct {
    int64_t first_row, end_row, first_column, end_column;
} Part;

INLINE real *slice(Binding b, int64_t t) { return b.stack + b.first + (t & b.mask) * b.delta; }

/* Cells y + dy onwards, for |dy| <= NY / 2. Only an edge vector can wrap or overhang. */
INLINE vec get(int edge, const real *row, int64_t y, int64_t dy) {
    if (!edge || (dy == 0 && NY % LANES == 0)) return load(row + y + dy);
    int64_t start = y + dy;
    start += start < 0 ? NY : start >= NY ? -NY : 0;
    if (NY >= LANES) return load_wrapped(row + start, NY - start < LANES ? NY - start : LANES, NY);
    vec x = {0};
    for (int i = 0; i < NY; i++) x[i] = row[(start + i) % NY];
    return x;
}

INLINE void put(int edge, real *row, int64_t y, vec x) {
    if (!edge || NY % LANES == 0)
        store(row + y, x);
    else
        store_part(row + y, x, NY - y < LANES ? NY - y : LANES);
}

/* States are slices of the tape, and so come from memory. This takes a sixth off a light 2-D step,
 * but adds a tenth to a 3-D one, whose next plane is already on its way. */
INLINE void ask_ahead(const real *p) {
    __builtin_prefetch(p + (NY < 1024 ? NY : 0) + 4096 / REAL_BYTES);
}

/* Zero in the lanes that overhang the row. */
INLINE vec cells_only(int edge, int64_t y, vec x) {
    return edge && NY - y < LANES ? blend(lanes_below(NY - y), x, splat(0)) : x;
}

/* Runs the cells' code over a row that it reads from `left` to `right` of each cell. */
#define EACH_VECTOR(left, right, ...)                                              \
    for (int64_t y = part.first_column; y < part.end_column; y += LANES)           \
        if ((left == 0 && right == 0 && NY % LANES == 0) ||                        \
            __builtin_expect(y + (left) >= 0 && y + (right) + LANES <= NY, 1)) {   \
            enum { EDGE = 0 };                                                     \
            __VA_ARGS__                                                            \
        } else {                                                                   \
            enum { EDGE = 1 };                                                     \
            __VA_ARGS__                                                            \
        }

static void meet(int team) {
    if (team > 1) {
#pragma omp barrier
    }
}

static void step(const Job *job, int64_t t, Part part, int team);

static void march(const void *argument, const void *unused, int thread, int team) {
    const Job *job = argument;
    const int64_t vectors = (NY + LANES - 1) / LANES;
    Part part = {ROWS * thread / team, ROWS * (thread + 1) / team, 0, NY};
    if (ROWS < 4 * team && ROWS % team)
        part = (Part){0, ROWS, vectors * thread / team * LANES, vectors * (thread + 1) / team * LANES};
    for (int64_t t = 0; t < job->steps; t++) {
        step(job, t, part, team);
        meet(team);
    }
}

void run(const Job *job) { on_threads(job->threads, march, job, 0); }
