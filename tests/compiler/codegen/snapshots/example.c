#include "grid.h"
UNARY(tanh)

void stage0(Part part, void *const *arguments) {
    enum { NY = 64, UNROLL = 2 };
    real *const u_ptr = arguments[0];
    real *const kappa_ptr = arguments[1];
    real *const scratch0_ptr = arguments[2];
    real *const u_tape_ptr = arguments[3];
    // example.py:7: flux = kappa * torch.tanh(u.roll(-1) - u)
    const vec kappa_v0 = splat(kappa_ptr[0]);
    for (uint64_t row = part.first_row; row < part.end_row; row++) {
        real *const u_row0 = u_ptr;
        real *const scratch0_row1 = scratch0_ptr;
        FOR_EACH_VECTOR_PEELED(0, 0, 0, 63,
            ROW_VARIABLES(
                OPEN_WINDOW(u_row0, 0, 1)
            ),
            SLIDE_WINDOW(u_row0)
            // example.py:7: flux = kappa * torch.tanh(u.roll(-1) - u)
            const vec u_v1 = EDGE ? load_between(load_only(u_row0 + 1, 1, y, 0, 63), u_row0 - 63, 1, y, 63, 64) : IN_WINDOW(u_row0, 1);
            const vec u_v2 = EDGE ? load_cells(EDGE, u_row0, 1, y, NY) : IN_WINDOW(u_row0, 0);
            const vec v3 = u_v1 - u_v2;
            const vec v4 = vec_tanh(v3);
            const vec flux_v5 = kappa_v0 * v4;
            store_cells(EDGE, scratch0_row1, 1, y, NY, flux_v5);
            if (u_tape_ptr) stream(u_tape_ptr + row * NY + y, load(u_row0 + y));
        )
    }
}

void stage1(Part part, void *const *arguments) {
    enum { NY = 64, UNROLL = 2 };
    real *const u_ptr = arguments[0];
    real *const scratch0_ptr = arguments[1];
    real *const u_next_ptr = arguments[2];
    for (uint64_t row = part.first_row; row < part.end_row; row++) {
        real *const u_row0 = u_ptr;
        real *const scratch0_row1 = scratch0_ptr;
        real *const u_next_row2 = u_next_ptr;
        FOR_EACH_VECTOR_PEELED(0, 0, 1, 64,
            ROW_VARIABLES(
                OPEN_WINDOW(scratch0_row1, -1, 0)
            ),
            SLIDE_WINDOW(scratch0_row1)
            // example.py:8: return u + flux - flux.roll(1)
            const vec u_v0 = load_cells(EDGE, u_row0, 1, y, NY);
            const vec flux_v1 = EDGE ? load_cells(EDGE, scratch0_row1, 1, y, NY) : IN_WINDOW(scratch0_row1, 0);
            const vec v2 = u_v0 + flux_v1;
            const vec flux_v3 = EDGE ? load_between(load_only(scratch0_row1 + 63, 1, y, 0, 1), scratch0_row1 - 1, 1, y, 1, 64) : IN_WINDOW(scratch0_row1, -1);
            const vec v4 = v2 - flux_v3;
            store_cells(EDGE, u_next_row2, 1, y, NY, v4);
        )
    }
}

// stage0(u, kappa, scratch0, u_tape)
// barrier
// stage1(u, scratch0, u_next)
// barrier

#include "grid.h"
UNARY(tanh)

void stage0(Part part, void *const *arguments) {
    enum { NY = 64, UNROLL = 2 };
    real *const u_next_grad_ptr = arguments[0];
    real *const kappa_ptr = arguments[1];
    real *const u_ptr = arguments[2];
    real *const scratch0_ptr = arguments[3];
    real *const kappa_grad_ptr = arguments[4];
    // example.py:7: flux = kappa * torch.tanh(u.roll(-1) - u)
    const vec kappa_v3 = splat(kappa_ptr[0]);
    const vec v5 = splat(1.0);
    for (uint64_t row = part.first_row; row < part.end_row; row++) {
        real *const u_row0 = u_ptr;
        real *const u_next_grad_row1 = u_next_grad_ptr;
        real *const scratch0_row2 = scratch0_ptr;
        real *const kappa_grad_row3 = kappa_grad_ptr;
        FOR_EACH_VECTOR_PEELED(0, 0, 0, 63,
            ROW_VARIABLES(
                OPEN_WINDOW(u_next_grad_row1, 0, 1)
                OPEN_WINDOW(u_row0, 0, 1)
            ),
            prefetch(u_row0 + y);
            SLIDE_WINDOW(u_next_grad_row1)
            SLIDE_WINDOW(u_row0)
            // adjoint of example.py:8: return u + flux - flux.roll(1)
            const vec u_next_grad_v0 = EDGE ? load_cells(EDGE, u_next_grad_row1, 1, y, NY) : IN_WINDOW(u_next_grad_row1, 0);
            const vec u_next_grad_v1 = EDGE ? load_between(load_only(u_next_grad_row1 + 1, 1, y, 0, 63), u_next_grad_row1 - 63, 1, y, 63, 64) : IN_WINDOW(u_next_grad_row1, 1);
            const vec flux_grad_v2 = u_next_grad_v0 - u_next_grad_v1;
            // adjoint of example.py:7: flux = kappa * torch.tanh(u.roll(-1) - u)
            const vec v4 = flux_grad_v2 * kappa_v3;
            // example.py:7: flux = kappa * torch.tanh(u.roll(-1) - u)
            const vec u_v6 = EDGE ? load_between(load_only(u_row0 + 1, 1, y, 0, 63), u_row0 - 63, 1, y, 63, 64) : IN_WINDOW(u_row0, 1);
            const vec u_v7 = EDGE ? load_cells(EDGE, u_row0, 1, y, NY) : IN_WINDOW(u_row0, 0);
            const vec v8 = u_v6 - u_v7;
            const vec v9 = vec_tanh(v8);
            // adjoint of example.py:7: flux = kappa * torch.tanh(u.roll(-1) - u)
            const vec v10 = v9 * v9;
            const vec v11 = v5 - v10;
            const vec v12 = v4 * v11;
            const vec v13 = flux_grad_v2 * v9;
            store_cells(EDGE, scratch0_row2, 1, y, NY, v12);
            store_cells(EDGE, kappa_grad_row3, 1, y, NY, load_cells(EDGE, kappa_grad_row3, 1, y, NY) + v13);
        )
    }
}

void stage1(Part part, void *const *arguments) {
    enum { NY = 64, UNROLL = 2 };
    real *const u_next_grad_ptr = arguments[0];
    real *const scratch0_ptr = arguments[1];
    real *const u_grad_ptr = arguments[2];
    for (uint64_t row = part.first_row; row < part.end_row; row++) {
        real *const u_next_grad_row0 = u_next_grad_ptr;
        real *const scratch0_row1 = scratch0_ptr;
        real *const u_grad_row2 = u_grad_ptr;
        FOR_EACH_VECTOR_PEELED(0, 0, 1, 64,
            ROW_VARIABLES(
                OPEN_WINDOW(scratch0_row1, -1, 0)
            ),
            SLIDE_WINDOW(scratch0_row1)
            // adjoint of example.py:7: flux = kappa * torch.tanh(u.roll(-1) - u)
            const vec u_next_grad_v0 = load_cells(EDGE, u_next_grad_row0, 1, y, NY);
            const vec v1 = EDGE ? load_cells(EDGE, scratch0_row1, 1, y, NY) : IN_WINDOW(scratch0_row1, 0);
            const vec v2 = u_next_grad_v0 - v1;
            const vec v3 = EDGE ? load_between(load_only(scratch0_row1 + 63, 1, y, 0, 1), scratch0_row1 - 1, 1, y, 1, 64) : IN_WINDOW(scratch0_row1, -1);
            const vec v4 = v2 + v3;
            store_cells(EDGE, u_grad_row2, 1, y, NY, v4);
        )
    }
}

// stage0(u_next_grad, kappa, u, scratch0, kappa_grad)
// barrier
// stage1(u_next_grad, scratch0, u_grad)
// barrier
