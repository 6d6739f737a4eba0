/* The program's commands. Each gets its own name as argv[0] and returns the exit status. */
#ifndef RAPT_CLI_COMMANDS_H
#define RAPT_CLI_COMMANDS_H

/* EXIT_FAILURE means that the work ran and something was wrong. */
#define EXIT_USAGE 2

int info_command(int argc, char **argv);
int features_command(int argc, char **argv); /* rapt info --features */
int check_command(int argc, char **argv);
int bench_command(int argc, char **argv);
int tune_command(int argc, char **argv);
int compile_command(int argc, char **argv);

#endif
