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

/* Mirrored in generated.py. */
typedef struct {
    int64_t depth, phases, shares;
    const int64_t *starts;
    const Task *tasks;
    const Call *calls;
} Plan;

static void run_task(const Job *job, const Call *call, const Step at, const Part *part) {
    void *slots[1 + call->argument_count], **const pointers = slots + 1;
    pointers[-1] = call->bytecode;
    for (int64_t i = 0; i < call->argument_count; i++) {
        const Argument argument = call->arguments[i];
        pointers[i] = (char *)array_at(&job->arrays[argument.binding], at) + argument.offset;
    }
    call->function(*part, pointers);
}

/* OpenMP may start fewer threads than the plan has shares. Each then takes several. */
void take_steps(const Job *job, const Step *rows, int64_t count, int thread, int team) {
    const Plan *plan = job->plan;
    for (int64_t first = 0; first < count; first += plan->depth)
        for (int64_t phase = 0; phase < plan->phases; phase++) {
            const int64_t *starts = plan->starts + phase * plan->shares;
            for (int64_t share = thread; share < plan->shares; share += team)
                for (int64_t n = starts[share]; n < starts[share + 1]; n++) {
                    const Task *task = &plan->tasks[n];
                    const int64_t step = first + task->level;
                    if (step < count)
                        run_task(job, &plan->calls[task->call], rows[step], &task->part);
                }
            barrier(job->barrier, team);
        }
}
