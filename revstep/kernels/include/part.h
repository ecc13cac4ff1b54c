/* The interface between generated stages and c/stages.c, which calls them. */
#pragma once
#include <stdint.h>

/* The cells that one call computes. Its columns start at a cache line, and end there or at NY. */
typedef struct {
    int64_t first_row, end_row, first_column, end_column;
} Part;

typedef void Stage(Part part, void *const *arguments);
