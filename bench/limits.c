/* Loops that each reach one limit of the machine, on every thread, in the kernels' own vectors. */
#include "simd.h"
#include "threads.h"

typedef struct {
    real *cells; /* `count` for each thread */
    int64_t count, rounds;
} Load;

/* Independent chains, enough to hide each latency and few enough for sixteen registers. */
enum { CHAINS = 7 };

#define LIMIT(name, ...)                                                    \
    static void name##_share(const void *argument, int thread, int team) {  \
        const Load given = *(const Load *)argument;                         \
        real *const p = given.cells + thread * given.count;                 \
        const vec factor = load(p);                                         \
        vec a[CHAINS], b[CHAINS];                                           \
        EACH_CHAIN a[i] = load(p + i), b[i] = load(p + CHAINS + i);         \
        for (int64_t round = 0; round < given.rounds; round++)              \
            for (int64_t y = 0; y < given.count; y += 2 * CHAINS * LANES)   \
                EACH_CHAIN { __VA_ARGS__; }                                 \
        stream_fence();                                                     \
        EACH_CHAIN store(p + i * LANES, (a[i] + b[i]) * 0 + 1);             \
    }                                                                       \
    void name(int team, real *cells, int64_t count, int64_t rounds) {       \
        on_threads(team, name##_share, &(Load){cells, count, rounds});      \
    }

#define EACH_CHAIN _Pragma("GCC unroll CHAINS") for (int i = 0; i < CHAINS; i++)
#define AT(k) (p + y + (2 * i + k) * LANES)

/* Each does one operation for each of its cells. Some cores add and multiply in separate units. */
LIMIT(arithmetic, a[i] = mul_add(a[i], factor, factor), b[i] += factor)
LIMIT(division, a[i] /= factor, b[i] /= factor)
LIMIT(reading, a[i] += load(AT(0)), b[i] += load(AT(1)))
LIMIT(updating, store(AT(0), load(AT(0)) * factor), store(AT(1), load(AT(1)) * factor))
LIMIT(streaming, stream(AT(0), factor), stream(AT(1), factor))
