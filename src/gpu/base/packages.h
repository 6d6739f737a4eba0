/* Where Python's packages lie. PyTorch's bring the vendors' compilers and runtimes. */
#ifndef RAPT_GPU_PACKAGES_H
#define RAPT_GPU_PACKAGES_H

#include <stdbool.h>

/* Calls `visit` with each folder of Python packages that this process has loaded code from, then
 * with those of the active environment, until it returns true. */
bool rapt_visit_package_folders(bool (*visit)(const char *folder));

#endif
