/* Runs a stage from the bytecode of codegen/c_bytecode.py, which takes no time to build.
 *
 * Each instruction works on a block of cells: some whole rows, or a part of one. A register holds a
 * value of each of those cells, with no gap between rows, and a vector more that overhangs them.
 * The arithmetic is spelled as in a compiled stage, so the results have the same bits.
 */
#pragma once
#include "cells.h"
#include "part.h"

/* These are mirrored in c_bytecode.py, which numbers the pointwise operations from FIRST_POINTWISE. */
enum { END, NUMBER, SCALAR_ARGUMENT, IN_BOUNDS, LOAD, STORE, ADD, ADD_TO_SUMS, FIRST_POINTWISE };
enum { MOST_REGISTERS = 64, MASKED_ROW = -1 };

/* A few registers of the longest kind fit the first cache. All lengths are whole lines. */
enum { POOL_CELLS = 65536 / REAL_BYTES, MOST_CELLS = 2048 / REAL_BYTES, LINE = 64 / REAL_BYTES };

/* A move between a register and memory has these operands: an argument, a cell of it, and a Map. */
typedef struct {
    int64_t operation, result, operands[4];
} Instruction;

/* `depth` is the length of the grid's last axis but one. A block lies within one run of that. */
typedef struct {
    int64_t registers, width, depth;
    Instruction instructions[];
} Bytecode;

/* Its cell y is at offset + y / period * stride. */
typedef struct {
    int64_t start, stop, period, offset, stride;
} Segment;

/* After the segments come its other axes, from the last: a length, and each index's offset. */
typedef struct {
    int64_t is_masked, is_identity, axis_count, segment_count;
    Segment segments[];
} Map;

typedef struct {
    const Bytecode *code;
    void *const *arguments;
    int64_t first_row, rows, first_column, columns;
    int64_t pitch; /* between the registers' own cells in `pool` */
    real *pool;
    const real *registers[MOST_REGISTERS]; /* there, or in an array that needs no copy */
} Block;

INLINE mask load_mask(const real *p) {
    mask m;
    __builtin_memcpy(&m, p, sizeof m);
    return m;
}

INLINE void store_mask(real *p, mask m) { __builtin_memcpy(p, &m, sizeof m); }

INLINE real *result_of(Block *block, const Instruction *at) {
    real *cells = block->pool + at->result * block->pitch;
    block->registers[at->result] = cells;
    return cells;
}

INLINE const Map *map_of(const Block *block, const Instruction *at) {
    return (const Map *)((const int64_t *)block->code + at->operands[2]);
}

INLINE real *array_of(const Block *block, const Instruction *at) {
    real *array = block->arguments[at->operands[0]];
    return array ? array + at->operands[1] : 0;
}

static void fill(real *to, int64_t cells, real x) {
    for (int64_t i = 0; i < cells; i += LANES) store(to + i, splat(x));
}

/* The offsets of the block's rows along one axis, to which *rest must be added. Null if masked. */
static const int64_t *row_offsets(const Block *block, const Map *map, int64_t *rest) {
    const int64_t *axis = (const int64_t *)(map->segments + map->segment_count);
    int64_t row = block->first_row;
    *rest = 0;
    if (map->axis_count == 1) return axis + 1 + row;
    const int64_t *offsets = axis + 1 + row % *axis;
    for (int64_t n = 1; n < map->axis_count; n++) {
        row /= *axis;
        axis += 1 + *axis;
        if (axis[1 + row % *axis] == MASKED_ROW) return 0;
        *rest += axis[1 + row % *axis];
    }
    return offsets;
}

INLINE void copy_run(real *to, const real *from, int64_t count) {
    for (int64_t i = 0; i + LANES < count; i += LANES) store(to + i, load(from + i));
    store(to + count - LANES, load(from + count - LANES));
}

/* Moves the block's cells between a register and an array, as `operation` says. */
INLINE void move(const Block *block, const Map *map, real *cells, real *array, int operation) {
    int64_t rest;
    const int64_t *offsets = row_offsets(block, map, &rest);
    const int64_t first = block->first_column, columns = block->columns, rows = block->rows;
    for (int64_t n = 0; offsets && n < map->segment_count; n++) {
        const Segment segment = map->segments[n];
        int64_t start = segment.start > first ? segment.start : first, place = start;
        const int64_t stop = segment.stop < first + columns ? segment.stop : first + columns;
        if (segment.period > 1) {
            start += (segment.period - (start - segment.start) % segment.period) % segment.period;
            place = start / segment.period;
        }
        const int64_t count = stop - start, offset = rest + segment.offset + place * segment.stride;
        const int is_run = segment.stride == 1 && segment.period == 1 && count >= LANES;
        for (int64_t row = 0; row < rows && count > 0; row++) {
            if (offsets[row] == MASKED_ROW) continue;
            real *own = cells + row * columns + start - first, *other = array + offset + offsets[row];
            int64_t i = 0;
            if (is_run && operation != ADD) {
                copy_run(operation == LOAD ? own : other, operation == LOAD ? other : own, count);
                continue;
            }
            for (; is_run && i + LANES <= count; i += LANES, other += LANES)
                store(other, load(other) + load(own + i));
            for (; i < count; i += segment.period, other += segment.stride)
                if (operation == LOAD)
                    own[i] = *other;
                else
                    *other = operation == ADD ? *other + own[i] : own[i];
        }
    }
}

static void load_block(Block *block, const Instruction *at, real *array) {
    const Map *map = map_of(block, at);
    const int64_t cells = block->rows * block->columns;
    if (map->is_identity && cells % LANES == 0) {
        const int64_t first = block->first_row * block->code->width + block->first_column;
        block->registers[at->result] = array + first;
        return;
    }
    real *result = result_of(block, at);
    if (map->is_masked) fill(result, cells, 0);
    store(result + cells, splat(0));
    move(block, map, result, array, LOAD);
}

/* Each row adds its vectors to the first of the sums at operands[1] times its block's number. */
static void add_to_sums(const Block *block, const Instruction *at) {
    const int64_t columns = block->columns;
    for (int64_t row = 0; row < block->rows; row++) {
        const real *terms = block->registers[at->result] + row * columns;
        real *sums = block->arguments[at->operands[0]];
        sums += (block->first_row + row) / at->operands[2] * at->operands[1];
        vec sum = load(sums);
        for (int64_t y = 0; y < columns; y += LANES)
            sum += y + LANES <= columns ? load(terms + y) : load_part(terms + y, columns - y);
        store(sums, sum);
    }
}

/* Any instruction but a pointwise one. A store's `result` is the register that it reads. */
static void run_movement(Block *block, const Instruction *at) {
    const int64_t cells = block->rows * block->columns;
    real one = 1;
    double number;
    switch (at->operation) {
    case NUMBER:
        __builtin_memcpy(&number, at->operands, sizeof number);
        fill(result_of(block, at), cells, number);
        break;
    case SCALAR_ARGUMENT:
        fill(result_of(block, at), cells, *array_of(block, at));
        break;
    case IN_BOUNDS:
        load_block(block, at, &one);
        for (real *p = result_of(block, at), *end = p + cells; p < end; p += LANES)
            store_mask(p, is_ne(load(p), splat(0)));
        break;
    case LOAD:
        load_block(block, at, array_of(block, at));
        break;
    case STORE: /* to a tape, which may be null */
        if (array_of(block, at))
            move(block, map_of(block, at), (real *)block->registers[at->result],
                 array_of(block, at), STORE);
        break;
    case ADD:
        move(block, map_of(block, at), (real *)block->registers[at->result], array_of(block, at),
             ADD);
        break;
    default:
        add_to_sums(block, at);
    }
}

/* Moves on to the next block of a part, and says whether there is one. */
static int next_block(Block *block, const Part *part) {
    const int64_t width = block->code->width, depth = block->code->depth;
    const int64_t end = part->end_column < width ? part->end_column : width;
    const int64_t room = block->pitch - LINE;
    block->first_column += block->columns;
    if (block->first_column >= end) {
        block->first_column = part->first_column;
        block->first_row += block->rows;
    }
    if (block->first_row >= part->end_row || block->first_column >= end) return 0;
    block->columns = end - block->first_column < room ? end - block->first_column : room;
    block->rows = block->columns == width ? room / width : 1;
    const int64_t in_run = depth - block->first_row % depth;
    if (block->rows > in_run) block->rows = in_run;
    if (block->rows > part->end_row - block->first_row) block->rows = part->end_row - block->first_row;
    return 1;
}

/* A case of INTERPRET, which computes each vector of its result from VEC(n) and MASK(n). */
#define VEC(n) load(operands[n] + i)
#define MASK(n) load_mask(operands[n] + i)
#define POINTWISE(number, put, ...)                                              \
    case FIRST_POINTWISE + number:                                               \
        for (int64_t i = 0; i < cells; i += LANES) put(result + i, __VA_ARGS__); \
        break;

/* The body of a stage's function, given its cases. The bytecode comes before its first argument. */
#define INTERPRET(...)                                                                         \
    real pool[POOL_CELLS] __attribute__((aligned(64)));                                        \
    Block block;                                                                               \
    block.code = arguments[-1];                                                                \
    block.arguments = arguments;                                                               \
    block.first_row = part.first_row;                                                          \
    block.first_column = part.first_column;                                                    \
    block.rows = block.columns = 0;                                                            \
    block.pitch = POOL_CELLS / block.code->registers / LINE * LINE;                            \
    if (block.pitch > MOST_CELLS + LINE) block.pitch = MOST_CELLS + LINE;                      \
    block.pool = pool;                                                                         \
    while (next_block(&block, &part))                                                          \
        for (const Instruction *at = block.code->instructions; at->operation != END; at++) {   \
            if (at->operation < FIRST_POINTWISE) {                                             \
                run_movement(&block, at);                                                      \
                continue;                                                                      \
            }                                                                                  \
            const int64_t cells = block.rows * block.columns;                                  \
            const real *operands[4];                                                           \
            for (int n = 0; n < 4; n++) operands[n] = block.registers[at->operands[n]];        \
            real *const result = result_of(&block, at);                                        \
            switch (at->operation) { __VA_ARGS__ }                                             \
        }
