/* Calls the stages of generated code, as a plan of tasks.py says. It is the same for every step. */
#include "part.h"
#include "time_loop.h"

typedef struct {
    int64_t binding, offset;
} Argument;

typedef struct {
    Stage *function;
    const Argument *arguments;
    int64_t argument_count;
    void *bytecode; /* for the function of interpreter.h */
} Call;

typedef struct {
    int64_t call, level;
    Part part;
} Task;

/* Where an array of an inner loop lies. Each of its pointers is an argument of the loop's call. */
typedef struct {
    int64_t array, start, stride, mask; /* at step k, `start + (k & mask) * stride` bytes in */
    int64_t first, last;                /* what it is at those two steps instead, or -1 */
} Place;

/* Plan and Loop are mirrored in generated.py. */
typedef struct Plan {
    int64_t depth, phases, shares;
    const int64_t *starts;
    const Task *tasks;
    const Call *calls;
    const struct Loop *const *loops; /* by phase: the inner loop that is its one task, or null */
} Plan;

typedef struct {
    int64_t place, operand, bytes;
} Copy;

typedef struct Loop {
    const Plan *plan;
    int64_t steps, has_barriers;
    const Place *places;
    int64_t flag, count; /* the places of the integers by which it ends early, or -1 */
    const Copy *copies;
    int64_t copy_count;
} Loop;

/* The steps that a plan is taking: the rows of a job's table, or else those of an inner loop. */
typedef struct {
    const Job *job;
    const Step *rows;
    const Loop *loop;
    void *const *operands; /* the arguments of that loop's call */
    int64_t start;         /* the first step that it takes */
} Frame;

INLINE char *address(const Frame *frame, int64_t binding, int64_t step) {
    if (!frame->loop) return array_at(&frame->job->arrays[binding], frame->rows[step]);
    const Place *place = &frame->loop->places[binding];
    if (step == frame->start && place->first >= 0) return frame->operands[place->first];
    if (step == frame->loop->steps - 1 && place->last >= 0) return frame->operands[place->last];
    const int64_t offset = place->start + (step & place->mask) * place->stride;
    return (char *)frame->operands[place->array] + offset;
}

INLINE void find_arguments(const Frame *frame, const Call *call, int64_t step, void **pointers) {
    for (int64_t i = 0; i < call->argument_count; i++) {
        const Argument argument = call->arguments[i];
        pointers[i] = address(frame, argument.binding, step) + argument.offset;
    }
}

static inline void run_task(const Frame *frame, const Call *call, int64_t step, const Part *part) {
    void *slots[1 + call->argument_count], **const pointers = slots + 1;
    pointers[-1] = call->bytecode;
    find_arguments(frame, call, step, pointers);
    call->function(*part, pointers);
}

static int64_t run_plan(const Plan *plan, const Frame *frame, int64_t end, int thread, int team);

/* Every thread takes part in an inner loop, which ends with a barrier. */
static void run_loop(const Frame *outer, const Loop *loop, const Call *call, int64_t step,
                     int thread, int team) {
    void *operands[call->argument_count];
    find_arguments(outer, call, step, operands);
    Frame frame = {.job = outer->job, .loop = loop, .operands = operands};
    if (loop->count >= 0) frame.start = loop->steps - *(int64_t *)address(&frame, loop->count, 0);
    const int64_t end = run_plan(loop->plan, &frame, loop->steps, thread, team);
    for (int64_t n = 0; n < loop->copy_count; n++) {
        const Copy copy = loop->copies[n];
        const int64_t low = copy.bytes * thread / team, high = copy.bytes * (thread + 1) / team;
        const char *source = address(&frame, copy.place, end);
        __builtin_memcpy((char *)operands[copy.operand] + low, source + low, high - low);
    }
    if (!loop->has_barriers || loop->flag >= 0 || loop->count >= 0)
        barrier(outer->job->barrier, team);
}

/* OpenMP may start fewer threads than the plan has shares. Each then takes several.
 *
 * A flag is read after the barrier that ends the step which wrote it, and is not written again
 * before the next such barrier. So all threads agree on where a loop ends, which this returns. */
static int64_t run_plan(const Plan *plan, const Frame *frame, int64_t end, int thread, int team) {
    const int has_barriers = !frame->loop || frame->loop->has_barriers;
    const int64_t flag = frame->loop ? frame->loop->flag : -1;
    for (int64_t first = frame->start; first < end; first += plan->depth) {
        if (flag >= 0 && !*(int64_t *)address(frame, flag, first)) return first;
        for (int64_t phase = 0; phase < plan->phases; phase++) {
            const int64_t *starts = plan->starts + phase * plan->shares;
            if (plan->loops[phase]) {
                const Call *call = &plan->calls[plan->tasks[*starts].call];
                run_loop(frame, plan->loops[phase], call, first, thread, team);
                continue;
            }
            for (int64_t share = thread; share < plan->shares; share += team)
                for (int64_t n = starts[share]; n < starts[share + 1]; n++) {
                    const Task *task = &plan->tasks[n];
                    const int64_t step = first + task->level;
                    if (step < end) run_task(frame, &plan->calls[task->call], step, &task->part);
                }
            if (has_barriers) barrier(frame->job->barrier, team);
        }
    }
    return end;
}

void take_steps(const Job *job, const Step *rows, int64_t count, int thread, int team) {
    run_plan(job->plan, &(Frame){.job = job, .rows = rows}, count, thread, team);
}
