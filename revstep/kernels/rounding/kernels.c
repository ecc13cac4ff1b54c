/* Rounds rows of reals to fewer bits, and widens them again; tape/compressed.py has the format.
 *
 * Built per variant: REAL_BYTES, and the FORMAT of the rounded values. A row is read twice, for its
 * scale and then for its values, and the second read finds it in cache. Every result has the bits
 * that the PyTorch twin gives, apart from the payload of a NaN.
 */
#include <stdbool.h>
#include "time_loop.h"

#define FLOAT32 0
#define BFLOAT16 1
#define FLOAT16 2

#define GAIN ((real)0x1p14)

/* How many values ahead decoding asks for the tape. */
#define AHEAD 1024

/* Rows are encoded in batches of so many values, which stay in the nearest cache. */
#define BATCH_VALUES 1024

/* Values go in groups of as many as a vector has floats. */
enum { GROUP = VECTOR_BYTES / 4 };
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef real reals __attribute__((vector_size(GROUP * REAL_BYTES)));

/* Stored whole, a group of two vectors would go through the stack. */
typedef union {
    reals whole;
    vec parts[GROUP / LANES];
} Split;

#if FORMAT == FLOAT32
typedef float rounded;
#else
typedef uint16_t rounded;
#endif
typedef rounded packed __attribute__((vector_size(GROUP * sizeof(rounded))));

/* The exponent's field, in the highest 32 bits of a real. */
#if REAL_BYTES == 8
enum { EXPONENT = 0x7ff00000, EXPONENT_ONE = 0x00100000 };
#define SMALLEST_NORMAL __DBL_MIN__
#define LARGEST __DBL_MAX__
#else
enum { EXPONENT = 0x7f800000, EXPONENT_ONE = 0x00800000 };
#define SMALLEST_NORMAL __FLT_MIN__
#define LARGEST __FLT_MAX__
#endif
enum { TOP_BINADE = EXPONENT - EXPONENT_ONE, LOW_BITS = 8 * REAL_BYTES - 32 };

INLINE ints select_ints(ints chosen, ints a, ints b) { return (chosen & a) | (~chosen & b); }

/* To the nearest, with ties to even. No finite value is above 2^15 in size, and none is infinite or
 * NaN if they are `all_finite`. */
INLINE packed narrowed(floats x, bool all_finite) {
#if FORMAT == FLOAT32
    return x;
#elif FORMAT == BFLOAT16
    words high = ((words)x + 0x7fff + ((words)x >> 16 & 1)) >> 16;
    if (!all_finite) high = (words)select_ints(x != x, 0x7fc0 - (ints){0}, (ints)high);
    return __builtin_convertvector(high, packed);
#elif defined(__F16C__)
    packed halves;
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(x));
    return halves;
#else
    /* Adding a half leaves a subnormal's bits at the low end of the sum's. */
    const ints size = (ints)x & 0x7fffffff;
    const ints subnormal = (ints)((floats)size + 0.5f) - 0x3f000000;
    const ints normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    ints half = select_ints(size < 0x38800000, subnormal, normal);
    if (!all_finite) half = select_ints(size >= 0x7f800000, 0x7c00 | ((x != x) & 0x200), half);
    return __builtin_convertvector(half | ((ints)x >> 16 & 0x8000), packed);
#endif
}

INLINE floats widened(packed x) {
#if FORMAT == FLOAT32
    return x;
#elif FORMAT == BFLOAT16
    return (floats)(__builtin_convertvector(x, words) << 16);
#elif defined(__F16C__)
    floats wide;
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "v"(x));
    return wide;
#else
    const words half = __builtin_convertvector(x, words);
    const ints size = (ints)half & 0x7fff;
    const floats subnormal = __builtin_convertvector(size, floats) * 0x1p-24f;
    ints wide = select_ints(size < 0x400, (ints)subnormal, (size << 13) + 0x38000000);
    wide |= (size >= 0x7c00) & 0x7f800000;
    return (floats)((words)wide | half >> 15 << 31);
#endif
}

/* Runs the last argument for the group at each `y` of a row of GROUP values or more. The last group
 * overlaps the one before. */
#define FOR_EACH_GROUP(width, ...)                                   \
    _Pragma("GCC unroll 2")                                          \
    for (int64_t y = 0; y < (width) - GROUP; y += GROUP) __VA_ARGS__ \
    const int64_t y = (width) - GROUP;                               \
    __VA_ARGS__

INLINE ints larger(ints a, ints b) {
    for (int i = 0; i < GROUP; i++) a[i] = a[i] > b[i] ? a[i] : b[i];
    return a;
}

/* The largest field of the exponent in a row. */
INLINE int32_t largest_exponent(const real *row, int64_t width) {
    const bits field = ((lane_bits)EXPONENT << LOW_BITS) - (bits){0};
    ints most = {0};
    FOR_EACH_GROUP(width, {
        for (int lane = 0; lane < GROUP; lane += LANES)
            most = larger(most, (ints)((bits)load(row + y + lane) & field));
    })
    int32_t exponent = 0;
    for (int i = 0; i < GROUP; i++) exponent = exponent > most[i] ? exponent : most[i];
    return exponent;
}

/* The power of two that has this field for its exponent. */
INLINE real power_of_two(int32_t exponent) {
    return ((vec)(((lane_bits)exponent << LOW_BITS) - (bits){0}))[0];
}

/* If the row `is_usual`, `factor` is the reciprocal of its scale, and else the scale itself. */
INLINE void encode_values(const real *row, rounded *values, int64_t width, real factor,
                          bool is_usual) {
    FOR_EACH_GROUP(width, {
        reals x;
        __builtin_memcpy(&x, row + y, sizeof x);
        x = (is_usual ? x * factor : x / factor) * GAIN;
        const packed group = narrowed(__builtin_convertvector(x, floats), is_usual);
        __builtin_memcpy(values + y, &group, sizeof group);
    })
}

/* For a row that has a value in the top binade, or one that is not finite. */
static real unusual_scale(const real *row, int64_t width) {
    real largest = SMALLEST_NORMAL;
    for (int64_t y = 0; y < width; y++) {
        const real size = row[y] < 0 ? -row[y] : row[y];
        if (size > largest && size <= LARGEST) largest = size;
    }
    if (largest > LARGEST / 2) return largest;
    return ((vec)((bits)splat(largest) & (bits)splat(__builtin_inf())))[0];
}

/* Returns the row's scale. */
INLINE real encode_row(const real *row, rounded *values, int64_t width, int32_t exponent) {
    if (exponent >= TOP_BINADE) {
        const real scale = unusual_scale(row, width);
        encode_values(row, values, width, scale, false);
        return scale;
    }
    exponent = exponent ? exponent : EXPONENT_ONE;
    encode_values(row, values, width, power_of_two(TOP_BINADE - exponent), true);
    return power_of_two(exponent);
}

/* The exponents of several rows are found first, so that no row waits for its own. */
static void encode_rows(const real *exact, rounded *values, real *scales, int64_t count,
                        int64_t width) {
    const int64_t batch = width > BATCH_VALUES ? 1 : BATCH_VALUES / width;
    int32_t exponents[BATCH_VALUES / GROUP];
    for (int64_t first = 0; first < count; first += batch) {
        const int64_t end = first + batch < count ? first + batch : count;
        for (int64_t i = first; i < end; i++)
            exponents[i - first] = largest_exponent(exact + i * width, width);
        for (int64_t i = first; i < end; i++)
            scales[i] =
                encode_row(exact + i * width, values + i * width, width, exponents[i - first]);
    }
}

static void decode_rows(real *exact, const rounded *values, const real *scales, int64_t count,
                        int64_t width) {
    for (int64_t i = 0; i < count; i++, exact += width, values += width) {
        const real scale = scales[i];
        FOR_EACH_GROUP(width, {
            __builtin_prefetch(values + AHEAD + y);
            packed group;
            __builtin_memcpy(&group, values + y, sizeof group);
            const Split x = {__builtin_convertvector(widened(group), reals)};
            for (int part = 0; part < GROUP / LANES; part++)
                store(exact + y + part * LANES, x.parts[part] * (1 / GAIN) * scale);
        })
    }
}

/* A leaf of less than a group is one row, and goes through one that is padded with zeros. */
static void convert_short_row(real *row, rounded *values, real *scale, int64_t width,
                              bool encodes) {
    real padded_row[GROUP] = {0};
    rounded padded_values[GROUP] = {0};
    if (encodes) {
        __builtin_memcpy(padded_row, row, width * sizeof *row);
        encode_rows(padded_row, padded_values, scale, 1, GROUP);
        __builtin_memcpy(values, padded_values, width * sizeof *values);
    } else {
        __builtin_memcpy(padded_values, values, width * sizeof *values);
        decode_rows(padded_row, padded_values, scale, 1, GROUP);
        __builtin_memcpy(row, padded_row, width * sizeof *row);
    }
}

/* A job's plan, from c_codec.py. For each leaf, the job has three arrays. A leaf of no rows is
 * only copied. */
typedef struct {
    int64_t leaf_count;
    struct {
        int64_t rows, width;
    } leaves[];
} Plan;
enum { EXACT, VALUES, SCALES, ARRAYS_PER_LEAF };

static void copy_share(void *to, const void *from, int64_t size, int thread, int team) {
    const int64_t first = size * thread / team, end = size * (thread + 1) / team;
    __builtin_memcpy((char *)to + first, (const char *)from + first, end - first);
}

/* A thread takes the same rows as it does in a step's kernels, or takes turns if rows are few. The
 * first barrier is for a job before it that has none. */
INLINE void convert(const Job *job, const Step *steps, int64_t count, int thread, int team,
                    bool encodes) {
    const Plan *plan = job->plan;
    barrier(job->barrier, team);
    for (int64_t n = 0; n < count; n++)
        for (int64_t leaf = 0; leaf < plan->leaf_count; leaf++) {
            const Binding *arrays = job->arrays + ARRAYS_PER_LEAF * leaf;
            real *exact = slot_at(&arrays[EXACT], steps[n]);
            rounded *values = slot_at(&arrays[VALUES], steps[n]);
            real *scales = slot_at(&arrays[SCALES], steps[n]);
            const int64_t rows = plan->leaves[leaf].rows, width = plan->leaves[leaf].width;
            if (!rows) {
                if (encodes)
                    copy_share(values, exact, arrays[EXACT].stride, thread, team);
                else
                    copy_share(exact, values, arrays[EXACT].stride, thread, team);
                continue;
            }
            const int64_t share = rows < team ? (thread + n + leaf) % team : thread;
            const int64_t first = rows * share / team, own = rows * (share + 1) / team - first;
            if (!own) continue;
            exact += first * width;
            values += first * width;
            if (width < GROUP)
                convert_short_row(exact, values, scales, width, encodes);
            else if (encodes)
                encode_rows(exact, values, scales + first, own, width);
            else
                decode_rows(exact, values, scales + first, own, width);
        }
    barrier(job->barrier, team);
}

void encode_steps(const Job *job, const Step *rows, int64_t count, int thread, int team) {
    convert(job, rows, count, thread, team, true);
}

void decode_steps(const Job *job, const Step *rows, int64_t count, int thread, int team) {
    convert(job, rows, count, thread, team, false);
}
