/* A problem's score_mod and mask_mod on the CPU. */
#ifndef RAPT_CPU_FUNCTIONS_H
#define RAPT_CPU_FUNCTIONS_H

#include "core/function/functions.h"
#include "cpu/team.h"

/* Bounds an output over `count` of the open block's lanes, and these columns. */
rapt_bounds rapt_lanes_over(const rapt_worker *w, rapt_output output, int lane, int count,
                            rapt_interval columns);

/* Follows the hook's other steps. The tile's first `rows` lanes are real; the rest are hidden. */
void rapt_apply_functions(const rapt_worker *w, const rapt_tile *tile, int rows);

/* Looks for a bad read at a visible score, if the problem asks. It writes no result. */
rapt_status rapt_cpu_check_reads(const rapt_cpu_run *run);

/* captured_gradient.c. The first gives the bytes of workspace that the second needs. */
size_t rapt_captured_gradient_bytes(const rapt_problem *p, rapt_cpu_plan *plan);
void rapt_cpu_captured_gradient(const rapt_cpu_run *run, double work);

#endif
