/* The system headers that are precompiled. They may come before a source's first line, so no source
 * can define a feature-test macro; and they may not, so each still includes what it uses. */
#include <fenv.h>
#include <math.h>
#include <sched.h>
#include <stdint.h>
#include <time.h>
#if defined(__AVX__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
