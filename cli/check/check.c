/* `rapt check` and `rapt bench`: the same trials, untimed and timed. */
#include "check/trials.h"
#include "commands.h"

#include <stdlib.h>

/* Small enough for a minute on any machine, and ragged against every tile size. */
static const char builtin_cases[] =
    "name|group|dtype|batch|heads_q|heads_kv|len_q|len_k|dim_qk|mask|extra\n"
    "d64|core|bf16|2|3|3|333|333|64|none\n"
    "d64-causal|core|fp16|2|4|2|515|515|64|causal\n"
    "d128|core|fp16|1|2|2|257|700|128|none\n"
    "d128-causal|core|bf16|2|4|1|400|400|128|causal\n"
    "d256|core|bf16|1|2|2|300|161|256|none\n"
    "d256-causal|core|bf16|1|2|1|290|421|256|causal\n"
    "many-tiles|core|bf16|9|16|8|260|260|64|causal\n"
    "more-queries|core|bf16|2|2|2|400|130|128|causal\n"
    "top-left|core|bf16|2|2|2|150|400|64|causal-top-left\n"
    "one-token|core|bf16|3|2|2|1|1|64|none\n"
    "no-keys|core|bf16|2|2|2|5|0|64|none\n"
    "peaked|core|bf16|1|2|2|200|600|128|none|amplitude=4\n"
    "from-lse|core|bf16|2|2|2|200|200|64|causal|outputs=lse d_lse\n"
    "deterministic|core|bf16|2|8|2|520|520|128|causal|deterministic\n"
    "fp32|types|fp32|2|4|2|200|277|64|causal\n"
    "fp32-results|types|bf16|1|2|2|200|200|128|none|out_type=fp32 grad_type=fp32\n"
    "fp8|types|e4m3|2|4|2|200|500|128|causal|descale=BxH\n"
    "d7|dims|bf16|2|2|2|70|90|7|none\n"
    "d72|dims|bf16|2|2|2|200|200|72|none\n"
    "d192-128|dims|bf16|1|2|2|300|300|192|causal|dim_v=128\n"
    "d512|dims|bf16|1|1|1|130|200|512|none\n"
    "heads-first|layouts|bf16|2|4|2|200|200|64|causal|layout=heads-first\n"
    "padded|layouts|bf16|2|4|2|150|200|128|none|layout=padded\n"
    "strided|layouts|fp16|2|2|2|100|150|64|causal|layout=strided\n"
    "unaligned|layouts|bf16|2|2|2|100|150|64|none|layout=unaligned\n"
    "window|masks|bf16|1|4|2|700|700|128|causal|window=150\n"
    "two-sided|masks|bf16|1|2|2|400|500|64|none|window=33 window_right=70\n"
    "chunks|masks|bf16|1|2|2|400|500|64|causal|chunk=96 position_q=40 position_k=40\n"
    "bool-mask|masks|bf16|2|2|2|150|200|64|none|bool_mask=Bx1xQxK\n"
    "block-mask|masks|bf16|1|2|2|500|640|64|none|block_mask=1xHxQxK\n"
    "packed|ragged|bf16|-|4|2|700|700|128|causal|lens=37/300/0/1/129/200\n"
    "packed-cross|ragged|bf16|-|2|2|-|-|64|causal|lens_q=0/5/200/70 lens_k=7/300/130/0\n"
    "lengths|ragged|bf16|3|2|2|200|300|64|none|lengths_q=200/1/77 lengths_k=1/65/290 "
    "starts_k=0/9/3\n"
    "softcap|scores|bf16|1|2|2|200|300|128|causal|softcap=5 amplitude=2\n"
    "negative-scale|scores|bf16|1|2|2|150|150|64|causal|scale=-0.125\n"
    "bias|scores|bf16|2|2|2|150|200|64|none|bias=1xHxQxK\n"
    "alibi-sinks|scores|bf16|2|4|2|200|200|64|causal|alibi=H sinks=H outputs=stats/max_logit\n"
    "dropout|scores|bf16|2|2|2|200|260|128|causal|dropout=0.2\n"
    "probs|scores|bf16|1|2|2|70|100|64|causal|dropout=0.5 outputs=probs/dropout_mask passes=fwd\n"
    "decode|decode|bf16|3|8|2|1|2000|128|none|lengths_k=2000/1/777 passes=fwd outputs=lse\n"
    "splits|decode|fp16|1|4|4|3|700|64|causal|splits=8 passes=fwd\n"
    "paged|decode|bf16|3|8|2|4|1008|128|causal|page=16 lengths_k=1000/4/333\n"
    "paged-prefill|decode|bf16|-|4|2|-|768|128|causal|page=256 lens_q=150/1 lengths_k=700/20\n"
    "append|decode|bf16|2|4|2|3|500|128|causal|append=3 lengths_k=400/0 rotary=64 cache_index\n"
    "fp8-cache|decode|bf16|2|8|2|1|900|128|none|kv_type=e4m3 descale=H\n"
    "token-descales|decode|fp16|2|8|2|2|896|128|causal|kv_type=e4m3 token_descale page=16\n"
    "latent|decode|bf16|2|16|1|1|600|576|none|dim_v=512 v_in_k page=64\n";

static const char check_help[] =
    "usage: rapt check [FILE...] [options] [keys]\n\n"
    "Runs cases and compares the results with attention in float64. With no file and no keys, or\n"
    "with --only, it runs a built-in set; its groups are core, types, dims, layouts, masks, "
    "ragged,\n"
    "scores and decode.\n\n"
    "  rapt check\n"
    "  rapt check --batch 2 --heads 8 --len 1000 --dim 128 --causal\n";

static const char bench_help[] =
    "usage: rapt bench [FILE...] [options] [keys]\n\n"
    "Checks cases, then times them.\n\n"
    "  rapt bench --batch 4 --heads 16 --len 4k --dim 128 --causal\n"
    "  rapt bench cases.csv --kernels family=hopper --kernels family=portable\n";

static int run_command(int argc, char **argv, int command) {
    options o;
    int status = EXIT_SUCCESS;
    if (options_read(argc, argv, command, command == FOR_CHECK ? builtin_cases : NULL, &o)) {
        fprintf(stderr, "rapt %s: %s\n", argv[0], rapt_last_error());
        status = EXIT_USAGE;
    } else if (o.help) {
        options_print_help(command, command == FOR_CHECK ? check_help : bench_help);
    } else {
        trial_set *set = trials_of_options(&o);
        set->timed = command == FOR_BENCH;
        if (o.list) {
            report_list(set);
        } else {
            status = trials_run(set) ? report_end(set) : EXIT_FAILURE;
        }
        trials_free(set);
    }
    options_free(&o);
    return status;
}

int check_command(int argc, char **argv) {
    return run_command(argc, argv, FOR_CHECK);
}

int bench_command(int argc, char **argv) {
    return run_command(argc, argv, FOR_BENCH);
}
