/* Kernel overrides, parsed from text such as "family=hopper,tile_k=128". */
#ifndef RAPT_CORE_SETTINGS_H
#define RAPT_CORE_SETTINGS_H

#include "rapt.h"

#include <stdbool.h>

#define RAPT_MAX_SETTINGS 16
#define RAPT_SETTING_NAME 24

typedef struct rapt_settings {
    char family[RAPT_SETTING_NAME]; /* empty lets the back end choose */
    int count;
    struct {
        char name[RAPT_SETTING_NAME];
        int value;
        bool taken;
    } numbers[RAPT_MAX_SETTINGS];
    bool packed;                 /* choose only among the kernels that a pack is sure to hold */
    bool fell_back;              /* and not among optional ones, for want of a compiler */
    struct rapt_settings *asked; /* for the tuner: gets each name asked for, and its value */
} rapt_settings;

rapt_status rapt_settings_parse(const char *text, rapt_settings *settings);

/* The named number, marked as taken, or `otherwise` if it was not given. */
int rapt_setting(rapt_settings *settings, const char *name, int otherwise);

/* Fails if a number was given that nothing took. `kernels` names what was chosen. */
rapt_status rapt_settings_all_taken(const rapt_settings *settings, const char *kernels);

/* An environment variable's value; null if it is unset or empty, or the program is setuid. */
const char *rapt_variable(const char *name);

#endif
