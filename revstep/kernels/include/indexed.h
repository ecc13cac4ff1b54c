/* Loads and sums at indices that a step computes, for generated C.
 *
 * They are macros, as the field and the index may each have any dtype. The first `count` lanes
 * exist. An index is unsigned in registers, so a negative one is out of range too. A lane whose
 * index is out of range touches no field, and sets *bad.
 */
#pragma once

#define FOR_EACH_VALID_LANE(size, index, count, bad, statement)                                    \
    _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++) {                            \
        if (lane >= (count)) continue;                                                             \
        if (__builtin_expect((uint64_t)(index)[lane] < (size), 1))                                 \
            statement;                                                                             \
        else                                                                                       \
            __atomic_store_n(bad, 1, __ATOMIC_RELAXED);                                            \
    }

/* field[index] in each lane, as a vector whose type has the suffix t. */
#define LOAD_AT(t, field, size, index, count, bad)                                                 \
    ({                                                                                             \
        vec##t loaded = {0};                                                                       \
        FOR_EACH_VALID_LANE(size, index, count, bad, loaded[lane] = (field)[(index)[lane]])        \
        loaded;                                                                                    \
    })

/* field[index] += x, lane after lane, since indices may repeat. */
#define ADD_AT(field, size, index, count, bad, x)                                                  \
    FOR_EACH_VALID_LANE(size, index, count, bad, (field)[(index)[lane]] += (x)[lane])
