/* Starting a team of OpenMP threads, and its barrier. */
#pragma once
#include <fenv.h>
#include <stdint.h>
#ifdef _OPENMP
#if __has_include(<omp.h>)
#include <omp.h>
#else /* Apple's clang compiles the pragmas, but comes without the header. */
int omp_get_thread_num(void);
int omp_get_num_threads(void);
#endif
#endif

/* One thread's share of a call. `team` counts the threads, and `thread` is below it. */
typedef void Work(const void *argument, int thread, int team);

/* Calls work on each of at most `team` threads. Workers borrow the caller's floating-point mode, or
 * torch.set_flush_denormal would hold for some of the results only. */
static void on_threads(int team, Work work, const void *argument) {
#ifdef _OPENMP
    if (team > 1) {
        fenv_t callers;
        fegetenv(&callers);
#pragma omp parallel num_threads(team)
        {
            fenv_t own;
            fegetenv(&own);
            fesetenv(&callers);
            work(argument, omp_get_thread_num(), omp_get_num_threads());
            fesetenv(&own);
        }
        return;
    }
#endif
    work(argument, 0, 1);
}

static inline void barrier(int team) {
    if (team > 1) {
#pragma omp barrier
    }
}
