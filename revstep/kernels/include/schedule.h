/* The C twin of step_table.from_runs, for kernels whose step can be as short as 50 ns.
 *
 * NumPy takes about 20 ns for each row of the table, and this a tenth of that.
 */
#pragma once
#include "time_loop.h"

/* One row of the Runs in tape/schedule.py. */
typedef struct {
    int64_t kind, start, count, slot;
} Run;
enum { SKIP_RUN, RECORD_RUN, REVERSE_RUN };

/* Fills `rows`, which has one for each step of the runs. */
void from_runs(const Run *runs, int64_t run_count, Step *rows) {
    for (int64_t n = 0; n < run_count; n++) {
        const Run run = runs[n];
        for (int64_t rank = 0; rank < run.count; rank++) {
            const int64_t offset = run.kind == REVERSE_RUN ? run.count - 1 - rank : rank;
            const int32_t time = run.start + offset;
            const int32_t before = time % 2 ? -2 : -1, after = time % 2 ? -1 : -2;
            int32_t source = run.slot + offset, target = source + 1;
            if (run.kind == SKIP_RUN) {
                source = rank == 0 ? run.slot : before;
                target = rank == run.count - 1 ? run.slot + 1 : after;
            }
            int32_t *row = *rows++;
            row[CODE] = run.kind == REVERSE_RUN ? REVERSE : FORWARD;
            row[TIME] = time;
            row[OUTPUT] = 0;
            row[SOURCE] = source;
            row[TARGET] = target;
            row[BEFORE] = before;
            row[AFTER] = after;
        }
    }
}
