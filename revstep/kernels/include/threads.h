/* Starting a team of OpenMP threads, and its barrier. */
#pragma once
#include <fenv.h>
#include <sched.h>
#include <stdint.h>
#include <time.h>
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

/* Where one team meets. It starts as zeros, and every member must use the same one. Arrivals do not
 * write the cache line that the waiting threads read. Its size is mirrored in c/routine.py. */
typedef struct {
    _Alignas(128) uint32_t arrived;
    _Alignas(128) uint32_t round;
} Barrier;

/* A waiting thread spins, then offers its core to others, and at last sleeps between looks.
 *
 * OpenMP's own barrier spins for milliseconds, on a core that the awaited thread may need: beside a
 * second process, a stage of 15 us then takes 4,600, against 33 here. Yielding costs nothing on an
 * idle core, where a futex would add the time to wake it. */
enum { SPIN_NS = 2000, YIELD_NS = 2000000, NAP_NS = 50000, SPINS_PER_LOOK = 32 };

static inline int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Spins for a moment, and says whether `round` has ended. */
static inline int has_ended(const Barrier *state, uint32_t round) {
    for (int spin = 0; spin < SPINS_PER_LOOK; spin++) {
        if (__atomic_load_n(&state->round, __ATOMIC_ACQUIRE) != round) return 1;
#if defined(__x86_64__) || defined(__i386__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
    return 0;
}

static inline void await_end(const Barrier *state, uint32_t round) {
    if (has_ended(state, round)) return;
    const int64_t start = nanoseconds();
    while (!has_ended(state, round)) {
        const int64_t waited = nanoseconds() - start;
        if (waited > YIELD_NS)
            nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, 0);
        else if (waited > SPIN_NS)
            sched_yield();
    }
}

/* Returns when the whole team has called it. Each member then sees what all wrote before. */
static inline void barrier(Barrier *state, int team) {
    if (team == 1) return;
    /* The round cannot end before this thread arrives, so this reads the present one. */
    const uint32_t round = __atomic_load_n(&state->round, __ATOMIC_RELAXED);
    if (__atomic_add_fetch(&state->arrived, 1, __ATOMIC_ACQ_REL) < (uint32_t)team) {
        await_end(state, round);
        return;
    }
    __atomic_store_n(&state->arrived, 0, __ATOMIC_RELAXED);
    __atomic_store_n(&state->round, round + 1, __ATOMIC_RELEASE);
}
