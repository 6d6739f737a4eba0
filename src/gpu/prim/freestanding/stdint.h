/* The part of stdint.h that kernels use, for compilers that are given no system headers. */
#ifndef RAPT_FREESTANDING_STDINT_H
#define RAPT_FREESTANDING_STDINT_H

/* Some versions of hiprtc have already declared these two, as other types of the same size. */
#ifdef __HIP__
#define int64_t rapt_int64_t
#define uint64_t rapt_uint64_t
#endif

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;
typedef long intptr_t;
typedef unsigned long uintptr_t;

#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
#define UINT32_MAX 4294967295U
#define INT64_MAX 9223372036854775807L
#define UINT64_MAX 18446744073709551615UL
#define INT64_C(n) n##L
#define UINT32_C(n) n##U
#define UINT64_C(n) n##UL

#endif
