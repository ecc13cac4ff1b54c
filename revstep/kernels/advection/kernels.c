/* The advection-diffusion step and its adjoint on a CPU; stepper.py has the mathematics.
 *
 * Built per variant: REAL_BYTES, FIELDS (kappa and dt vary over the grid), and WANT_U, WANT_KAPPA,
 * WANT_DT, and FLUSH_STEPS. Memory traffic per cell and step is one real each way, the tape's.
 */
#include "sweep.h"

/* How far ahead the reverse step asks for the tape. Each level reads its own slice a row at a
 * time, which hardware prefetchers follow badly: 256 x 256 takes 1.5 times as long without. */
#define PREFETCH_ROWS 2

/* Mirrored by _Model in c_stepper.py. Strides count reals between batch entries. */
typedef struct {
    const real *u, *kappa, *dt;
    int64_t u_stride, kappa_stride, dt_stride;
    double coupling;
    real *tape;               /* [steps, batch, nx, ny], or NULL */
    int64_t streaming;        /* write the tape past the caches */
    real *u_bar;              /* [batch, nx, ny], to be multiplied by dt unless FIELDS */
    void *kappa_bar, *dt_bar; /* with FIELDS as u_bar; otherwise double [batch, nx] */
    double *wide[3];          /* where accumulators.py flushes each of those three, or NULL */
    int64_t reversed;         /* steps that the pass has reversed before this run */
} Model;

/* What the cells of one row share. It lives in registers. */
typedef struct {
    const real *in, *in_next, *u;
    real first, *out, *carry;
    int64_t pitch;
    vec coupling, left[3];
#if FIELDS
    const real *kappa, *kappa_next, *dt, *dt_next;
#else
    vec kappa, dt, k; /* k = dt * kappa */
#endif
} Shared;

INLINE Shared share(const Sweep *s, const Model *m, const Row *r) {
    const real *kappa = m->kappa + r->entry * m->kappa_stride;
    const real *dt = m->dt + r->entry * m->dt_stride;
    return (Shared){
        .in = r->in, .in_next = r->in_next, .first = r->in[0], .out = r->out,
        .u = m->u + r->entry * m->u_stride + r->x * s->ny,
        .carry = r->carry, .pitch = s->pitch, .coupling = splat((real)m->coupling),
#if FIELDS
        .kappa = kappa + r->x * s->ny, .kappa_next = kappa + r->x_next * s->ny,
        .dt = dt + r->x * s->ny, .dt_next = dt + r->x_next * s->ny,
#else
        .kappa = splat(*kappa), .dt = splat(*dt), .k = splat(*dt * *kappa),
#endif
    };
}

/* Unfused, so that the sign of v, which picks the branch, is the one PyTorch computes. */
INLINE vec gain(const Shared *r, vec c) { return 1 + r->coupling * c; }

/* (fx - fx[x-]) + (fy - fy[y-]), using the n-th carry. */
INLINE vec divergence(Cells at, Shared *r, int n, vec fx, vec fy) {
    return (fx - from_above(at, r->carry + n * r->pitch, fx)) + (fy - from_left(&r->left[n], fy));
}

typedef enum { DISCARD, STORE, STREAM } Recording;

INLINE void forward_cells(Cells at, Shared *r, real *record, Recording recording) {
    const vec c = get(at, r->in), c_x = get(at, r->in_next), c_y = get_right(at, r->in, r->first);
    if (recording == STORE) put(at, record, c);
    if (recording == STREAM && at.kind != SEAM) stream(record + at.y, c);
    const vec v = get(at, r->u) * gain(r, c);
    const vec up_x = if_positive(v, c, c_x), up_y = if_positive(v, c, c_y);
#if FIELDS
    const vec rate = mul_add(get(at, r->kappa), divergence(at, r, 0, c_x - c, c_y - c),
                             -divergence(at, r, 1, v * up_x, v * up_y));
    put(at, r->out, mul_add(get(at, r->dt), rate, c));
#else
    const vec fx = mul_add(v, up_x, r->kappa * (c - c_x));
    const vec fy = mul_add(v, up_y, r->kappa * (c - c_y));
    put(at, r->out, mul_add(-r->dt, divergence(at, r, 0, fx, fy), c));
#endif
}

INLINE void forward_row(const Sweep *s, const void *model, const Row *row) {
    const Model *m = model;
    const int64_t ny = s->ny;
    Shared r = share(s, m, row);
    if (!m->tape || !row->owned) {
        EACH_VECTOR(ny, forward_cells, &r, NULL, DISCARD);
        return;
    }
    real *record = m->tape + ((row->step * s->batch + row->entry) * s->nx + row->x) * ny;
    if (m->streaming && ny % LANES == 0 && (uintptr_t)record % VECTOR_BYTES == 0)
        EACH_VECTOR(ny, forward_cells, &r, record, STREAM);
    else
        EACH_VECTOR(ny, forward_cells, &r, record, STORE);
}

/* The reverse step's further inputs and outputs for one row. */
typedef struct {
    const real *c, *c_next, *c_ahead;
    real *u_bar;
#if FIELDS
    real *kappa_bar, *dt_bar;
#else
    vec advected, diffused; /* sums of -g * div f and of -g * lap c, by parts */
#endif
} Adjoint;

INLINE void accumulate(Cells at, real *sum, vec a, vec b) {
    put(at, sum, mul_add(a, b, get(at, sum)));
}

INLINE void reverse_cells(Cells at, Shared *r, Adjoint *a, bool owned) {
    if (at.kind != SEAM) __builtin_prefetch(a->c_ahead + at.y);
    const vec g = get(at, r->in), g_x = get(at, r->in_next), g_y = get_right(at, r->in, r->first);
    const vec c = get(at, a->c), c_x = get(at, a->c_next), c_y = get_right(at, a->c, a->c[0]);
    const vec u = get(at, r->u), w = gain(r, c), v = u * w;
    const vec up_x = if_positive(v, c, c_x), up_y = if_positive(v, c, c_y);
    const vec v_down = if_positive(v, splat(0), v), v_up = v - v_down;
#if FIELDS
    const vec dt = get(at, r->dt), kappa = get(at, r->kappa);
    const vec h = dt * g, h_x = get(at, r->dt_next) * g_x;
    const vec h_y = get_right(at, r->dt, r->dt[0]) * g_y;
    const vec ax = h_x - h, ay = h_y - h;
    const vec mx = get(at, r->kappa_next) * h_x - kappa * h;
    const vec my = get_right(at, r->kappa, r->kappa[0]) * h_y - kappa * h;
    const vec v_bar = mul_add(ax, up_x, ay * up_y);
    const vec kept = mul_add(v_up, ax + ay, mul_add(u * r->coupling, v_bar, mx + my));
    const vec handed = from_above(at, r->carry, mul_add(v_down, ax, -mx)) +
                       from_left(&r->left[0], mul_add(v_down, ay, -my));
    put(at, r->out, g + (kept + handed));
    if (WANT_KAPPA || WANT_DT) {
        const vec lap = divergence(at, r, 1, c_x - c, c_y - c);
        if (WANT_KAPPA && owned) accumulate(at, a->kappa_bar, h, lap);
        if (WANT_DT) {
            const vec rate = mul_add(kappa, lap, -divergence(at, r, 2, v * up_x, v * up_y));
            if (owned) accumulate(at, a->dt_bar, g, rate);
        }
    }
#else
    /* dt is factored out of ax, ay and v_bar. */
    const vec ax = g_x - g, ay = g_y - g;
    const vec v_bar = mul_add(ax, up_x, ay * up_y);
    const vec kept = mul_add(v_up + r->kappa, ax + ay, u * r->coupling * v_bar);
    const vec down = v_down - r->kappa;
    const vec handed = from_above(at, r->carry, down * ax) + from_left(&r->left[0], down * ay);
    put(at, r->out, mul_add(r->dt, kept + handed, g));
    if (owned && at.kind != SEAM) {
        if (WANT_DT) a->advected = mul_add(v, v_bar, a->advected);
        if (WANT_KAPPA || WANT_DT) a->diffused += mul_add(ax, c_x - c, ay * (c_y - c));
    }
#endif
    if (WANT_U && owned) accumulate(at, a->u_bar, v_bar, w);
}

static void flush(real *sums, double *wide, int64_t first, int64_t count) {
    if (!wide) return;
    for (int64_t i = first; i < first + count; i++) {
        wide[i] += sums[i];
        sums[i] = 0;
    }
}

INLINE void reverse_row(const Sweep *s, const void *model, const Row *row) {
    const Model *m = model;
    const int64_t ny = s->ny, line = row->entry * s->nx + row->x;
    const real *slice =
        m->tape + ((s->steps - 1 - row->step) * s->batch + row->entry) * s->nx * ny;
    Shared r = share(s, m, row);
    Adjoint a = {
        .c = slice + row->x * ny, .c_next = slice + row->x_next * ny,
        .c_ahead = slice + wrap(row->x_next + PREFETCH_ROWS, s->nx) * ny,
        .u_bar = WANT_U ? m->u_bar + line * ny : NULL,
#if FIELDS
        .kappa_bar = WANT_KAPPA ? (real *)m->kappa_bar + line * ny : NULL,
        .dt_bar = WANT_DT ? (real *)m->dt_bar + line * ny : NULL,
#endif
    };
    if (!row->owned) {
        EACH_VECTOR(ny, reverse_cells, &r, &a, false);
        return;
    }
    EACH_VECTOR(ny, reverse_cells, &r, &a, true);
    if (REAL_BYTES == 4 && (m->reversed + row->step + 1) % FLUSH_STEPS == 0) {
        flush(m->u_bar, m->wide[0], line * ny, ny);
        flush(m->kappa_bar, m->wide[1], line * ny, ny);
        flush(m->dt_bar, m->wide[2], line * ny, ny);
    }
#if !FIELDS
    /* One sum per row, so that no order of addition depends on the number of threads. */
    if (WANT_KAPPA) ((double *)m->kappa_bar)[line] -= lane_sum(r.dt * a.diffused);
    if (WANT_DT) ((double *)m->dt_bar)[line] += lane_sum(a.advected - r.kappa * a.diffused);
#endif
}

static __attribute__((noinline)) void forward_work(const void *s, const void *model, int thread,
                                                   int team) {
    sweep_blocks(s, model, forward_row, thread, team);
}

static __attribute__((noinline)) void reverse_work(const void *s, const void *model, int thread,
                                                   int team) {
    sweep_blocks(s, model, reverse_row, thread, team);
}

/* Follows the sweep's runs over the slots in `tape`. The cotangent goes back and forth between
 * `source` and `result`, once for each run that reverses. */
static void revolve_work(const void *sweep, const void *model, int thread, int team) {
    const Sweep *whole = sweep;
    const Model *given = model;
    const int64_t size = whole->batch * whole->nx * whole->ny;
    real *cotangent = (real *)whole->source, *vacant = whole->result;
    Sweep s = *whole;
    Model m = *given;
    for (const Run *run = whole->runs; run < whole->runs + whole->run_count; run++) {
        real *const slot = given->tape + run->slot * size;
        s.steps = run->count;
        m.tape = run->kind == SKIP ? NULL : slot;
        if (run->kind == REVERSE) {
            s.source = cotangent;
            s.result = vacant;
            reverse_work(&s, &m, thread, team);
            m.reversed += run->count;
            vacant = cotangent;
            cotangent = s.result;
        } else {
            s.source = slot;
            s.result = slot + (run->kind == SKIP ? 1 : run->count) * size;
            forward_work(&s, &m, thread, team);
        }
    }
}

void forward(const Sweep *s, const Model *m) { on_threads(s->threads, forward_work, s, m); }
void reverse(const Sweep *s, const Model *m) { on_threads(s->threads, reverse_work, s, m); }
void revolve(const Sweep *s, const Model *m) { on_threads(s->threads, revolve_work, s, m); }
