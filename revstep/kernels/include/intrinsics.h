/* The few x86 and NEON intrinsics that the kernels use, under their usual names.
 *
 * Parsing immintrin.h or arm_neon.h takes several times as long as compiling a light step. So each
 * is defined here by the compiler's builtin, as those headers do. A compiler that lacks one of the
 * builtins gets its own header instead, and so does a build with -DSYSTEM_INTRINSICS.
 */
#pragma once

#if defined(__has_builtin) && !defined(SYSTEM_INTRINSICS)
#define HAS_BUILTIN(name) __has_builtin(__builtin_##name)
#else
#define HAS_BUILTIN(name) 0
#endif

#if defined(__AVX__)

/* A later clang has these in the place of x86's own builtins. */
#define GENERIC_FMA HAS_BUILTIN(elementwise_fma)
#define GENERIC_SQRT HAS_BUILTIN(elementwise_sqrt)

#if defined(__AVX512F__)
#define HAS_BUILTINS                                                                               \
    (HAS_BUILTIN(ia32_loadupd512_mask) && HAS_BUILTIN(ia32_storeupd512_mask) &&                    \
     HAS_BUILTIN(ia32_cmppd512_mask) && HAS_BUILTIN(ia32_rndscalepd_mask) &&                       \
     HAS_BUILTIN(ia32_bzhi_si) && (HAS_BUILTIN(ia32_vfmaddpd512_mask) || GENERIC_FMA) &&           \
     (HAS_BUILTIN(ia32_blendmpd_512_mask) || HAS_BUILTIN(ia32_selectpd_512)) &&                    \
     (HAS_BUILTIN(ia32_sqrtpd512_mask) || HAS_BUILTIN(ia32_sqrtpd512) || GENERIC_SQRT) &&          \
     (HAS_BUILTIN(ia32_movntpd512) || HAS_BUILTIN(nontemporal_store)))
#else
#define HAS_BUILTINS                                                                               \
    (HAS_BUILTIN(ia32_maskloadpd256) && HAS_BUILTIN(ia32_roundpd256) &&                            \
     (HAS_BUILTIN(ia32_vfmaddpd256) || GENERIC_FMA || !__FMA__) &&                                 \
     (HAS_BUILTIN(ia32_sqrtpd256) || GENERIC_SQRT) &&                                              \
     (HAS_BUILTIN(ia32_movntpd256) || HAS_BUILTIN(nontemporal_store)))
#endif

#if !HAS_BUILTINS
#include <immintrin.h>
#else

enum { _CMP_EQ_OQ = 0, _CMP_NEQ_UQ = 4, _CMP_LT_OQ = 17, _CMP_LE_OQ = 18 };
enum { _CMP_GE_OQ = 29, _CMP_GT_OQ = 30 };
enum { _MM_FROUND_TO_NEAREST_INT, _MM_FROUND_TO_NEG_INF, _MM_FROUND_TO_POS_INF, _MM_FROUND_TO_ZERO };
enum { _MM_FROUND_CUR_DIRECTION = 4, _MM_FROUND_NO_EXC = 8 };

#define _mm_sfence __builtin_ia32_sfence

#if defined(__AVX512F__)

typedef double __m512d __attribute__((vector_size(64)));
typedef float __m512 __attribute__((vector_size(64)));
typedef unsigned short __mmask16;

/* The last arguments of a builtin that also takes a mask and a rounding mode. */
#define UNMASKED -1, _MM_FROUND_CUR_DIRECTION

#define _bzhi_u32 __builtin_ia32_bzhi_si
#define _mm512_cmp_pd_mask(a, b, code) __builtin_ia32_cmppd512_mask(a, b, code, UNMASKED)
#define _mm512_cmp_ps_mask(a, b, code) __builtin_ia32_cmpps512_mask(a, b, code, UNMASKED)
#define _mm512_roundscale_pd(a, mode) __builtin_ia32_rndscalepd_mask(a, mode, a, UNMASKED)
#define _mm512_roundscale_ps(a, mode) __builtin_ia32_rndscaleps_mask(a, mode, a, UNMASKED)
#define _mm512_mask_loadu_pd(x, m, p) __builtin_ia32_loadupd512_mask(p, x, m)
#define _mm512_mask_loadu_ps(x, m, p) __builtin_ia32_loadups512_mask(p, x, m)
#define _mm512_maskz_loadu_pd(m, p) _mm512_mask_loadu_pd((__m512d){0}, m, p)
#define _mm512_maskz_loadu_ps(m, p) _mm512_mask_loadu_ps((__m512){0}, m, p)
#define _mm512_mask_storeu_pd(p, m, x) __builtin_ia32_storeupd512_mask(p, x, m)
#define _mm512_mask_storeu_ps(p, m, x) __builtin_ia32_storeups512_mask(p, x, m)
#define _mm512_mask_mov_pd(a, m, b) _mm512_mask_blend_pd(m, a, b)
#define _mm512_mask_mov_ps(a, m, b) _mm512_mask_blend_ps(m, a, b)

#if defined(__clang__)
#define _mm512_mask_blend_pd(m, a, b) __builtin_ia32_selectpd_512(m, b, a)
#define _mm512_mask_blend_ps(m, a, b) __builtin_ia32_selectps_512(m, b, a)
#else
#define _mm512_mask_blend_pd(m, a, b) __builtin_ia32_blendmpd_512_mask(a, b, m)
#define _mm512_mask_blend_ps(m, a, b) __builtin_ia32_blendmps_512_mask(a, b, m)
#endif

#if GENERIC_FMA
#define _mm512_fmadd_pd __builtin_elementwise_fma
#define _mm512_fmadd_ps __builtin_elementwise_fma
#else
#define _mm512_fmadd_pd(a, b, c) __builtin_ia32_vfmaddpd512_mask(a, b, c, UNMASKED)
#define _mm512_fmadd_ps(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, UNMASKED)
#endif

#if GENERIC_SQRT
#define _mm512_sqrt_pd __builtin_elementwise_sqrt
#define _mm512_sqrt_ps __builtin_elementwise_sqrt
#elif defined(__clang__)
#define _mm512_sqrt_pd(a) __builtin_ia32_sqrtpd512(a, _MM_FROUND_CUR_DIRECTION)
#define _mm512_sqrt_ps(a) __builtin_ia32_sqrtps512(a, _MM_FROUND_CUR_DIRECTION)
#else
#define _mm512_sqrt_pd(a) __builtin_ia32_sqrtpd512_mask(a, a, UNMASKED)
#define _mm512_sqrt_ps(a) __builtin_ia32_sqrtps512_mask(a, a, UNMASKED)
#endif

#if HAS_BUILTIN(nontemporal_store)
#define _mm512_stream_pd(p, x) __builtin_nontemporal_store(x, (__m512d *)(p))
#define _mm512_stream_ps(p, x) __builtin_nontemporal_store(x, (__m512 *)(p))
#else
#define _mm512_stream_pd __builtin_ia32_movntpd512
#define _mm512_stream_ps __builtin_ia32_movntps512
#endif

#else

typedef double __m256d __attribute__((vector_size(32)));
typedef float __m256 __attribute__((vector_size(32)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef int __v8si __attribute__((vector_size(32)));

#define _mm256_maskload_pd(p, m) __builtin_ia32_maskloadpd256((const __m256d *)(p), m)
#define _mm256_maskload_ps(p, m) __builtin_ia32_maskloadps256((const __m256 *)(p), (__v8si)(m))
#define _mm256_round_pd __builtin_ia32_roundpd256
#define _mm256_round_ps __builtin_ia32_roundps256

#if GENERIC_FMA
#define _mm256_fmadd_pd __builtin_elementwise_fma
#define _mm256_fmadd_ps __builtin_elementwise_fma
#else
#define _mm256_fmadd_pd __builtin_ia32_vfmaddpd256
#define _mm256_fmadd_ps __builtin_ia32_vfmaddps256
#endif

#if GENERIC_SQRT
#define _mm256_sqrt_pd __builtin_elementwise_sqrt
#define _mm256_sqrt_ps __builtin_elementwise_sqrt
#else
#define _mm256_sqrt_pd __builtin_ia32_sqrtpd256
#define _mm256_sqrt_ps __builtin_ia32_sqrtps256
#endif

#if HAS_BUILTIN(nontemporal_store)
#define _mm256_stream_pd(p, x) __builtin_nontemporal_store(x, (__m256d *)(p))
#define _mm256_stream_ps(p, x) __builtin_nontemporal_store(x, (__m256 *)(p))
#else
#define _mm256_stream_pd __builtin_ia32_movntpd256
#define _mm256_stream_ps __builtin_ia32_movntps256
#endif

#endif
#endif

#elif defined(__aarch64__)

#if HAS_BUILTIN(elementwise_fma) && HAS_BUILTIN(elementwise_sqrt)
#define NEON_BUILTIN(generic, own) __builtin_elementwise_##generic
#elif HAS_BUILTIN(aarch64_fmav2df) && HAS_BUILTIN(aarch64_roundevenv2df)
#define NEON_BUILTIN(generic, own) __builtin_aarch64_##own
#endif

#if !defined(NEON_BUILTIN)
#include <arm_neon.h>
#else
#define vfmaq_f64(c, a, b) NEON_BUILTIN(fma, fmav2df)(a, b, c)
#define vfmaq_f32(c, a, b) NEON_BUILTIN(fma, fmav4sf)(a, b, c)
#define vsqrtq_f64 NEON_BUILTIN(sqrt, sqrtv2df)
#define vsqrtq_f32 NEON_BUILTIN(sqrt, sqrtv4sf)
#define vrndmq_f64 NEON_BUILTIN(floor, floorv2df)
#define vrndmq_f32 NEON_BUILTIN(floor, floorv4sf)
#define vrndpq_f64 NEON_BUILTIN(ceil, ceilv2df)
#define vrndpq_f32 NEON_BUILTIN(ceil, ceilv4sf)
#define vrndq_f64 NEON_BUILTIN(trunc, btruncv2df)
#define vrndq_f32 NEON_BUILTIN(trunc, btruncv4sf)
#define vrndnq_f64 NEON_BUILTIN(roundeven, roundevenv2df)
#define vrndnq_f32 NEON_BUILTIN(roundeven, roundevenv4sf)
#endif

#endif
