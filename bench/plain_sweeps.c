/* Jacobi and heat as plain nested loops, for gcc -O3 -march=native -fopenmp. */

static void jacobi_sweep(long n, double (*restrict to)[n], double (*restrict f)[n]) {
#pragma omp parallel for
    for (long i = 1; i < n - 1; i++)
        for (long j = 1; j < n - 1; j++)
            to[i][j] = 0.2 * (f[i][j] + f[i][j - 1] + f[i][j + 1] + f[i + 1][j] + f[i - 1][j]);
}

void jacobi(long n, long steps, void *a, void *b) {
    for (long t = 0; t < steps; t++) {
        jacobi_sweep(n, b, a);
        jacobi_sweep(n, a, b);
    }
}

static void heat_sweep(long n, double (*restrict to)[n][n], double (*restrict f)[n][n]) {
#pragma omp parallel for
    for (long i = 1; i < n - 1; i++)
        for (long j = 1; j < n - 1; j++)
            for (long k = 1; k < n - 1; k++)
                to[i][j][k] = f[i][j][k] +
                              0.125 * (f[i + 1][j][k] + f[i - 1][j][k] + f[i][j + 1][k] +
                                       f[i][j - 1][k] + f[i][j][k + 1] + f[i][j][k - 1] -
                                       6 * f[i][j][k]);
}

void heat(long n, long steps, void *a, void *b) {
    for (long t = 0; t < steps; t++) {
        heat_sweep(n, b, a);
        heat_sweep(n, a, b);
    }
}
