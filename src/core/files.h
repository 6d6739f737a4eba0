/* Whole files, read and written so that a failure leaves nothing half done.
 *
 * `folder` is an open folder that `name` is relative to, or AT_FDCWD. */
#ifndef RAPT_CORE_FILES_H
#define RAPT_CORE_FILES_H

#include "core/error.h"

#include <fcntl.h>

/* Ends the name of a file that is still being written. */
#define RAPT_PARTIAL_SUFFIX ".partial"

/* Reads a regular file of at most `limit` bytes, and adds a zero byte. The caller frees *data. */
rapt_status rapt_file_read(int folder, const char *name, size_t limit, char **data, size_t *size);

/* Writes beside `name`, then renames: a reader sees the old file or the new one. */
rapt_status rapt_file_replace(int folder, const char *name, const void *data, size_t size,
                              mode_t mode);

/* The same for a file that a user named. A symbolic link is followed, an existing file keeps its
 * permissions, and a pipe or a device is simply written to. */
rapt_status rapt_file_save(const char *path, const void *data, size_t size);
/* Fails where saving is sure to, so that work is not done in vain. */
rapt_status rapt_file_check_savable(const char *path);

/* Makes the missing folders above a path, private to the user. Using the path shows a failure. */
void rapt_make_parents(char *path);

#endif
