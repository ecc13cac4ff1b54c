/* Starting OpenMP threads. */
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

typedef void Work(const void *job, const void *model, int thread, int team);

/* Calls work on each thread. Workers borrow the caller's floating-point mode, or
 * torch.set_flush_denormal would hold for some of the results only. */
static void on_threads(int64_t threads, Work work, const void *job, const void *model) {
#ifdef _OPENMP
    if (threads > 1) {
        fenv_t callers;
        fegetenv(&callers);
#pragma omp parallel num_threads((int)threads)
        {
            fenv_t own;
            fegetenv(&own);
            fesetenv(&callers);
            work(job, model, omp_get_thread_num(), omp_get_num_threads());
            fesetenv(&own);
        }
        return;
    }
#endif
    work(job, model, 0, 1);
}
