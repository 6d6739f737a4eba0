/* `rapt compile`, and that its packs serve plans. */
#include "harness.h"

#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static char output[1 << 18];

/* Returns the exit status; `output` gets both streams. */
static int rapt_compile(const char *arguments) {
    char command[512];
    setenv("RAPT_PROGRAM", RAPT_PROGRAM, 1);
    snprintf(command, sizeof command, "\"$RAPT_PROGRAM\" compile %s 2>&1", arguments);
    FILE *stream = popen(command, "r");
    output[fread(output, 1, sizeof output - 1, stream)] = '\0';
    int status = pclose(stream);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

#define assert_exits(arguments, status, words)                                                     \
    do {                                                                                           \
        int exit_status = rapt_compile(arguments);                                                 \
        assert_holds(output, words);                                                               \
        assert_int_equal(exit_status, status);                                                     \
    } while (0)

static void use_only(const char *pack) {
    setenv("RAPT_NVRTC", "./absent", 1);
    assert_ok(rapt_pack_load(pack));
}

static int64_t next_random(int64_t limit) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(state >> 33) % limit;
}

static int64_t random_size(int bits) {
    return 1 + next_random((int64_t)2 << next_random(bits));
}

/* Any problem without a score feature, in a common type and head dim. */
static rapt_problem random_common_problem(rapt_pass pass) {
    static const int32_t words[1];
    rapt_problem p = (pass == RAPT_FORWARD ? plain_problem : backward_problem)(
        RAPT_CUDA, random_size(8), random_size(15));
    p.device_index = (int32_t)next_random(2);
    if (next_random(2)) p.len_k = random_size(17);
    p.heads_kv = random_size(4);
    p.heads_q = p.heads_kv * random_size(4);
    p.dim_qk = 64 << next_random(3);
    p.flags = next_random(2) * RAPT_CAUSAL | next_random(2) * RAPT_TOP_LEFT;
    if (!next_random(3)) p.flags |= RAPT_HAS_WINDOW_LEFT, p.window_left = random_size(13);
    if (!next_random(6)) p.chunk = random_size(13);

    int64_t layout = next_random(pass == RAPT_FORWARD ? 4 : 3);
    if (layout == 1) p.queries.offsets = p.keys.offsets = words;
    if (layout >= 2) p.keys.lengths = words;
    if (layout == 3) p.page_table = words, p.page_size = 16 << next_random(5), p.page_count = 99;
    p.page_table_stride = p.page_table ? p.len_k : 0;
    rapt_type type = next_random(2) ? RAPT_F16 : RAPT_BF16;
    rapt_tensor *tensors[] = {&p.q, &p.out, &p.d_out, &p.d_q, &p.k, &p.v, &p.d_k, &p.d_v, &p.stats};
    for (size_t i = 0; i < COUNT(tensors); i++) {
        rapt_tensor *t = tensors[i];
        if (!t->type) continue;
        int64_t keys = p.page_table ? p.page_size : p.len_k;
        *t = t == &p.stats ? rapt_dense(t->data, RAPT_F32, p.len_q, p.heads_q, 2)
             : i < 4       ? rapt_dense(t->data, type, p.len_q, p.heads_q, p.dim_qk)
                           : rapt_dense(t->data, type, keys, p.heads_kv, p.dim_qk);
        if (layout == 1) t->stride[0] = 0;
    }
    return p;
}

TEST(the_common_pack_serves_every_common_problem) {
    stand_in.cards[1] = "sm_80";
    assert_exits("--arch sm_80,sm_90 -o common.pack", 0, "wrote common.pack");
    use_only("common.pack");
    assert_ok(merge_on(RAPT_CUDA, 1));
    for (int i = 0; i < 4000; i++) {
        rapt_problem p = random_common_problem(i % 2);
        assert_ok(plan_and_run(&p, i % 2));
    }
}

static void assert_same_file(const char *path, const char *other) {
    size_t sizes[2];
    char *first = read_file(path, &sizes[0]), *second = read_file(other, &sizes[1]);
    assert_int_equal(sizes[0], sizes[1]);
    assert_memory_equal(first, second, sizes[0]);
    free(first);
    free(second);
}

TEST(a_file_of_cases_gives_just_their_kernels) {
    write_text("cases.csv",
               "dtype,heads_q,len_q,dim_qk,mask,extra\nbf16,4,300,64,causal,softcap=9\n");
    assert_exits("--arch 9.0 --arch gfx942 cases.csv -o first.pack --dump a/b", 0, "gfx942");
    assert_true(find_files("a/b/*.sm_90a.cubin", NULL) && find_files("a/b/*.gfx942.hsaco", NULL));
    assert_exits("--arch 9.0 --arch gfx942 cases.csv -o second.pack --jobs 1", 0, "wrote");
    assert_same_file("first.pack", "second.pack");

    use_only("first.pack");
    rapt_problem p = plain_problem(RAPT_CUDA, 1, 300);
    assert_fails(plan_and_run(&p, RAPT_FORWARD), RAPT_NO_COMPILER, "no pack has");
    p.softcap = 30;
    assert_ok(plan_and_run(&p, RAPT_FORWARD));
}

TEST(a_pack_is_rebuilt_from_its_own_list_of_cases) {
    write_text("cases.csv", "name,len_q,extra\n"
                            "it's --odd,300,lens=100/200 scale=-0.5 kernels=family=portable\n"
                            "cache,1,len_k=512 page=16 append=1 rotary=32\n"
                            "left out,300,softcap=9\n");
    assert_exits("--arch sm_90,gfx942 cases.csv --only 'it*:bwd,cache' -o old.pack", 0, "wrote");
    assert_int_equal(remove("cases.csv"), 0);
    setenv("RAPT_KERNELS", "family=portable", 1); /* which the old pack was not made under */
    assert_exits("--from old.pack -o new.pack", 0, "wrote");
    assert_same_file("old.pack", "new.pack");
    assert_exits("--from new.pack -o new.pack", 0, "wrote");
    assert_same_file("old.pack", "new.pack");
}

TEST(from_takes_other_architectures_and_more_cases) {
    assert_exits("--arch sm_90,sm_80 --len 300 --passes fwd -o old.pack", 0, "wrote");
    assert_exits("--from old.pack --arch sm_90,gfx942 --list", 0, "gfx942   portable-fwd");
    assert_true(strstr(output, "hopper_forward") && !strstr(output, "sm_80"));
    assert_exits("--from old.pack --dim 32 --passes bwd --list", 0, "sm_80    portable-bwd");
    assert_holds(output, "hopper_forward");
    assert_exits("--from old.pack --every-length --list", 2, "cases given beside --from");
    assert_exits("--from absent.pack --list", 2, "cannot read absent.pack");
    write_text("notes.txt", "mine");
    assert_exits("--from notes.txt --list", 2, "notes.txt is not a pack");
}

TEST(a_pack_for_a_card_that_nvrtc_does_not_know_holds_a_relatives_code) {
    setenv("STAND_IN_OLD_NVRTC", "1", 1);
    assert_exits("--arch sm_110 --len 300 -o a.pack", 1, "cannot compile for sm_110");
    assert_exits("--arch sm_121 --len 300 -o a.pack", 0, "so it gets code for sm_120");
    stand_in.cards[0] = "sm_121";
    use_only("a.pack");
    rapt_problem p = plain_problem(RAPT_CUDA, 1, 300);
    p.flags = 0;
    assert_ok(plan_and_run(&p, RAPT_FORWARD));
}

TEST(a_pack_is_saved_through_a_link_and_keeps_its_mode) {
    struct stat status;
    assert_int_equal(symlink("real.pack", "link.pack"), 0);
    assert_exits("--arch sm_90 --len 9 -o link.pack", 0, "wrote");
    assert_int_equal(chmod("real.pack", 0660), 0);
    assert_exits("--arch sm_80 --len 9 -o link.pack", 0, "wrote");
    assert_exits("--from real.pack --list", 0, "sm_80");
    assert_true(lstat("real.pack", &status) == 0 && status.st_mode == (S_IFREG | 0660));
    assert_exits("--arch sm_80 --len 9 -o /dev/stdout", 1, "the pack needs another file");
    assert_exits("--arch sm_80 --len 9 -o /dev/null", 0, "wrote");
}

TEST(settings_need_suit_only_some_cards) {
    const char *shape =
        "--arch sm_90 --list --passes bwd --batch 16 --heads 16 --dim 128 --kernels";
    char arguments[200];
    snprintf(arguments, sizeof arguments, "%s heads_outermost=1", shape);
    assert_exits(arguments, 0, "hopper_backward");
    snprintf(arguments, sizeof arguments, "%s heads_outermost=2", shape);
    assert_exits(arguments, 2, "heads_outermost=2");
}

TEST(a_tile_that_registers_cannot_hold_is_refused) {
    assert_exits("--arch sm_90 --list --passes fwd --kernels consumers=3,tile_k=256", 2,
                 "too many registers");
}

TEST(every_length_finds_a_narrow_tuned_class) {
    const char *arguments = "--arch sm_90 --passes fwd --every-length --list --match 'portable*'";
    assert_exits(arguments, 2, "matches no kernel");
    write_text("tuned.txt",
               "rapt-tuning 1\n"
               "sm_90 fwd any any any any any any 1 37..40 700..701 5 family=portable");
    setenv("RAPT_TUNING", "tuned.txt", 1);
    assert_exits(arguments, 0, "portable");
}

TEST(strict_refuses_spills_and_serialised_products) {
    const char *const reports[][2] = {
        {"8 bytes spill stores\nUsed 255 registers", "SPILLS"},
        {"(C7514) wgmma.mma_async instructions are serialized\nUsed 99 registers", "(C7514) wgmma"},
        {"an unknown form", "have no report"},
    };
    assert_exits("--arch sm_90 --len 300 --strict", 0, "merge");
    for (size_t i = 0; i < COUNT(reports); i++) {
        setenv("STAND_IN_REPORT", reports[i][0], 1);
        assert_exits("--arch sm_90 --len 300 --strict -o strict.pack", 1, reports[i][1]);
        assert_exits("--arch sm_90 --len 300 -o lax.pack", 0, "wrote");
    }
    assert_int_equal(find_files("strict.pack*", NULL), 0);
}

TEST(mistakes_are_named_and_nothing_is_lost) {
    write_text("notes.txt", "mine");
    assert_exits("--len 9 -o a.pack", 2, "name the architectures");
    assert_exits("--len 9 --arch sm_90", 2, "name a pack with -o");
    assert_exits("--len 9 --arch sm_61 --list", 2, "\"sm_61\" is not one of");
    assert_exits("--len 9 --arch sm_90 --list --match 'x*'", 2, "matches no kernel");
    assert_exits("--len 9 --arch sm_90 --list --kernels x=1", 2, "has no such setting");
    assert_exits("--len 9 --arch sm_90 --list --dim 600", 2, "dim_qk is 600");
    assert_exits("--len 9 --arch sm_90 -o absent/a.pack", 1, "cannot write absent/a.pack");
    assert_exits("--len 9 --arch sm_90 -o notes.txt", 1, "is not a pack");
    setenv("STAND_IN_CLANG_ERROR", "planted", 1);
    assert_exits("--len 9 --arch sm_90,gfx942 -o a.pack", 1, "error: planted");
    setenv("RAPT_NVRTC", "./absent", 1);
    assert_exits("--len 9 --arch sm_90 -o a.pack", 1, "RAPT_NVRTC is ./absent");
    assert_int_equal(find_files("*", NULL), 1);
}
