/* stdbool.h, for compilers that are given no system headers. */
#ifndef RAPT_FREESTANDING_STDBOOL_H
#define RAPT_FREESTANDING_STDBOOL_H

#ifndef __cplusplus
#define bool _Bool
#define true 1
#define false 0
#endif

#endif
