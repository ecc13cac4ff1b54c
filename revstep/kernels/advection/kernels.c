/* The advection-diffusion step and its adjoint on a CPU; problem.py has the mathematics.
 *
 * Built per variant: REAL_BYTES, FIELDS (kappa and dt vary over the grid), and GRAD_U, GRAD_KAPPA
 * and GRAD_DT (which need gradients). Memory traffic per cell and step is one real each way, the
 * tape's.
 */
#include "schedule.h"
#include "sweep.h"

/* How far ahead the reverse step asks for the tape. Each level reads its own slice a row at a
 * time, which hardware prefetchers follow badly: 256 x 256 takes 1.5 times as long without. */
#define PREFETCH_ROWS 2

/* A job's plan, from c_routines.py. Strides count reals between batch entries. */
typedef struct {
    Sweep sweep;
    int64_t u_stride, kappa_stride, dt_stride;
    int64_t streaming; /* write the copy on the tape past the caches */
} Plan;

/* A job's arrays, as fused_stepper.py lists them. U_BAR is [batch, nx, ny], and leaves out its
 * factor dt unless FIELDS. With FIELDS the other sums are like it, and otherwise double
 * [batch, nx]. */
enum { U, KAPPA, DT, COUPLING, C };
enum { C_NEXT = C + 1, TAPE_COPY };
enum { C_BAR = C + 1, G, U_BAR, KAPPA_BAR, DT_BAR };

/* What the rows read of a job. It is a local copy, which no store to a grid can alias, so the
 * compiler need not load it afresh for each row. */
typedef struct {
    Plan plan;
    const real *u, *kappa, *dt;
    real coupling;
    Binding c, tape_copy;
    void *u_bar, *kappa_bar, *dt_bar;
} Model;

INLINE Model model_of(const Job *job) {
    return (Model){
        .plan = *(const Plan *)job->plan,
        .u = (real *)job->arrays[U].stack,
        .kappa = (real *)job->arrays[KAPPA].stack,
        .dt = (real *)job->arrays[DT].stack,
        .coupling = *(real *)job->arrays[COUPLING].stack,
        .c = job->arrays[C],
    };
}

/* What the cells of one row share. It lives in registers. */
typedef struct {
    const real *in, *in_next, *u;
    real first, *out, *carry;
    int64_t pitch;
    vec coupling, left[3];
#if FIELDS
    const real *kappa, *kappa_next, *dt, *dt_next;
#else
    vec kappa, dt;
#endif
} Shared;

INLINE Shared shared_by_row(const Model *m, const Row *r) {
    const Sweep *s = &m->plan.sweep;
    const real *u = m->u + r->entry * m->plan.u_stride;
    const real *kappa = m->kappa + r->entry * m->plan.kappa_stride;
    const real *dt = m->dt + r->entry * m->plan.dt_stride;
    return (Shared){
        .in = r->in, .in_next = r->in_next, .first = r->in[0], .out = r->out,
        .u = u + r->x * s->ny,
        .carry = r->carry, .pitch = s->pitch, .coupling = splat(m->coupling),
#if FIELDS
        .kappa = kappa + r->x * s->ny, .kappa_next = kappa + r->x_next * s->ny,
        .dt = dt + r->x * s->ny, .dt_next = dt + r->x_next * s->ny,
#else
        .kappa = splat(*kappa), .dt = splat(*dt),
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

/* Where a forward step must copy its input, if anywhere: to the tape that it was given for that,
 * or to the slot that the step before would have written, had the state not stayed in flight. */
INLINE real *record_of(const Model *m, const Row *row) {
    if (m->tape_copy.stack) return slot_at(&m->tape_copy, row->step);
    if (row->in_flight && row->step[m->c.column] >= 0) return slot_at(&m->c, row->step);
    return NULL;
}

INLINE void forward_row(const void *model, const Row *row) {
    const Model *m = model;
    const Plan *plan = &m->plan;
    const int64_t nx = plan->sweep.nx, ny = plan->sweep.ny;
    Shared r = shared_by_row(m, row);
    real *record = row->owned ? record_of(m, row) : NULL;
    if (!record) {
        FOR_ROW(ny, forward_cells, &r, NULL, DISCARD);
        return;
    }
    record += (row->entry * nx + row->x) * ny;
    if (plan->streaming && ny % LANES == 0 && (uintptr_t)record % VECTOR_BYTES == 0)
        FOR_ROW(ny, forward_cells, &r, record, STREAM);
    else
        FOR_ROW(ny, forward_cells, &r, record, STORE);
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
    const vec own = mul_add(v_up, ax + ay, mul_add(u * r->coupling, v_bar, mx + my));
    const vec from_previous = from_above(at, r->carry, mul_add(v_down, ax, -mx)) +
                              from_left(&r->left[0], mul_add(v_down, ay, -my));
    put(at, r->out, g + (own + from_previous));
    if (GRAD_KAPPA || GRAD_DT) {
        const vec lap = divergence(at, r, 1, c_x - c, c_y - c);
        if (GRAD_KAPPA && owned) accumulate(at, a->kappa_bar, h, lap);
        if (GRAD_DT) {
            const vec rate = mul_add(kappa, lap, -divergence(at, r, 2, v * up_x, v * up_y));
            if (owned) accumulate(at, a->dt_bar, g, rate);
        }
    }
#else
    /* dt is factored out of ax, ay and v_bar. */
    const vec ax = g_x - g, ay = g_y - g;
    const vec v_bar = mul_add(ax, up_x, ay * up_y);
    const vec own = mul_add(v_up + r->kappa, ax + ay, u * r->coupling * v_bar);
    const vec down = v_down - r->kappa;
    const vec from_previous =
        from_above(at, r->carry, down * ax) + from_left(&r->left[0], down * ay);
    put(at, r->out, mul_add(r->dt, own + from_previous, g));
    if (owned && at.kind != SEAM) {
        if (GRAD_DT) a->advected = mul_add(v, v_bar, a->advected);
        if (GRAD_KAPPA || GRAD_DT) a->diffused += mul_add(ax, c_x - c, ay * (c_y - c));
    }
#endif
    if (GRAD_U && owned) accumulate(at, a->u_bar, v_bar, w);
}

INLINE void reverse_row(const void *model, const Row *row) {
    const Model *m = model;
    const Sweep *s = &m->plan.sweep;
    const int64_t ny = s->ny, line = row->entry * s->nx + row->x;
    const real *c = (real *)slot_at(&m->c, row->step) + row->entry * s->nx * ny;
    Shared r = shared_by_row(m, row);
    Adjoint a = {
        .c = c + row->x * ny,
        .c_next = c + row->x_next * ny,
        .c_ahead = c + wrap(row->x_next + PREFETCH_ROWS, s->nx) * ny,
        .u_bar = GRAD_U ? (real *)m->u_bar + line * ny : NULL,
#if FIELDS
        .kappa_bar = GRAD_KAPPA ? (real *)m->kappa_bar + line * ny : NULL,
        .dt_bar = GRAD_DT ? (real *)m->dt_bar + line * ny : NULL,
#endif
    };
    if (!row->owned) {
        FOR_ROW(ny, reverse_cells, &r, &a, false);
        return;
    }
    FOR_ROW(ny, reverse_cells, &r, &a, true);
#if !FIELDS
    /* One sum per row, so that no order of addition depends on the number of threads. */
    double *kappa_bar = m->kappa_bar, *dt_bar = m->dt_bar;
    if (GRAD_KAPPA) kappa_bar[line] -= lane_sum(r.dt * a.diffused);
    if (GRAD_DT) dt_bar[line] += lane_sum(a.advected - r.kappa * a.diffused);
#endif
}

void forward_steps(const Job *job, const Step *rows, int64_t count, int thread, int team) {
    Model m = model_of(job);
    m.tape_copy = job->arrays[TAPE_COPY];
    const Binding *input = &job->arrays[C], *output = &job->arrays[C_NEXT];
    sweep(job, &m.plan.sweep, forward_row, &m, input, output, rows, count, thread, team);
}

void reverse_steps(const Job *job, const Step *rows, int64_t count, int thread, int team) {
    Model m = model_of(job);
    m.u_bar = job->arrays[U_BAR].stack;
    m.kappa_bar = job->arrays[KAPPA_BAR].stack;
    m.dt_bar = job->arrays[DT_BAR].stack;
    const Binding *input = &job->arrays[G], *output = &job->arrays[C_BAR];
    sweep(job, &m.plan.sweep, reverse_row, &m, input, output, rows, count, thread, team);
}
