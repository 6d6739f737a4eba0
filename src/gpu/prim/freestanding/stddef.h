/* The part of stddef.h that kernels use, for compilers that are given no system headers. */
#ifndef RAPT_FREESTANDING_STDDEF_H
#define RAPT_FREESTANDING_STDDEF_H

typedef unsigned long size_t;
typedef long ptrdiff_t;

#ifndef NULL
#define NULL 0
#endif

#endif
