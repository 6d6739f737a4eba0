/* Packs, and the choice among their architectures. */
#include "harness.h"

#include "gpu/base/architectures.h"
#include "gpu/jit/pack_format.h"

#include <sys/stat.h>

#define PACK "test.pack"

static void write_many(void) {
    write_pack(
        PACK,
        (const char *[]){"sm_80", "sm_86", "sm_90", "sm_120", "gfx942", "gfx11-generic", NULL},
        plain_problem(RAPT_CUDA, 2, 300));
}

static void write_one(void) {
    write_pack(PACK, (const char *[]){"sm_90", NULL}, plain_problem(RAPT_CUDA, 2, 300));
}

static void hide_compilers(void) {
    setenv("RAPT_NVRTC", "./absent", 1);
    setenv("RAPT_CLANG", "./absent", 1);
}

/* A card, and the architecture of the code that it must run; null if the pack has none for it. */
static const char *const *row;

static void runs_from_the_pack(void) {
    stand_in.cards[0] = row[0];
    rapt_problem p = plain_problem(row[0][0] == 's' ? RAPT_CUDA : RAPT_HIP, 2, 300);
    if (!row[1]) {
        assert_fails(plan_and_run(&p, RAPT_FORWARD), RAPT_NO_COMPILER, "no pack has");
        return;
    }
    assert_ok(plan_and_run(&p, RAPT_FORWARD));
    assert_holds(stand_in_last_launch()->arch, row[1]);
    assert_ok(merge_on(p.device, 0));
    assert_string_equal(stand_in_last_launch()->arch, row[1]);
    assert_string_equal(logged(), "");
}

TEST(each_card_takes_its_nearest_code_with_no_compiler) {
    const char *const rows[][2] = {
        {"sm_80", "sm_80"},
        {"sm_86", "sm_86"},
        {"sm_87", NULL},
        {"sm_89", "sm_86"},
        {"sm_90", "sm_90"},
        {"sm_121", "sm_120"},
        {"sm_100", NULL},
        {"gfx950", NULL},
        {"gfx1201", NULL},
        {"gfx942:sramecc+:xnack-", "gfx942"},
        {"gfx1151", "gfx11-generic"},
    };
    in_process(write_many);
    hide_compilers();
    setenv("RAPT_PACKS", ":" PACK ":" PACK, 1);
    for (size_t i = 0; i < COUNT(rows); i++) {
        row = rows[i];
        in_process(runs_from_the_pack);
    }
    assert_int_equal(find_files(CACHE, NULL), 0);
}

TEST(what_a_relatives_pack_lacks_is_compiled_for_the_card) {
    in_process(write_many);
    assert_ok(rapt_pack_load(PACK));
    stand_in.cards[0] = "sm_89";
    rapt_problem p = plain_problem(RAPT_CUDA, 2, 300);
    p.softcap = 30;
    assert_ok(plan_and_run(&p, RAPT_FORWARD));
    assert_string_equal(stand_in_last_launch()->arch, "sm_89");
}

static void write_for_few_sequences(void) {
    write_pack(PACK, (const char *[]){"sm_80", NULL}, plain_problem(RAPT_CUDA, 64, 48));
}

TEST(with_no_compiler_many_short_sequences_take_the_packed_kernels) {
    rapt_problem many = plain_problem(RAPT_CUDA, 4096, 48);
    in_process(write_for_few_sequences);
    assert_ok(rapt_pack_load(PACK));
    stand_in.cards[0] = "sm_80";
    hide_compilers();
    assert_ok(plan_and_run(&many, RAPT_FORWARD));
    assert_holds(logged(), "no pack holds brief_forward");
    many.kernels = "family=brief";
    assert_fails(plan_and_run(&many, RAPT_FORWARD), RAPT_NO_COMPILER, "no pack has");
}

TEST(only_sm_87_runs_its_code) {
    write_pack(PACK, (const char *[]){"sm_80", "sm_87", NULL}, plain_problem(RAPT_CUDA, 2, 300));
    assert_ok(rapt_pack_load(PACK));
    stand_in.cards[0] = "sm_87";
    stand_in.cards[1] = "sm_89";
    assert_ok(merge_on(RAPT_CUDA, 0));
    assert_string_equal(stand_in_last_launch()->arch, "sm_87");
    assert_ok(merge_on(RAPT_CUDA, 1));
    assert_string_equal(stand_in_last_launch()->arch, "sm_80");
}

static void compiles_for_the_row(void) {
    stand_in.cards[0] = row[0];
    rapt_problem p = plain_problem(RAPT_CUDA, 2, 300);
    if (!row[1]) {
        assert_fails(plan_and_run(&p, RAPT_FORWARD), RAPT_NO_COMPILER, "install a later one");
        return;
    }
    assert_ok(plan_and_run(&p, RAPT_FORWARD));
    assert_string_equal(stand_in_last_launch()->arch, row[1]);
    assert_ok(merge_on(RAPT_CUDA, 0));
    assert_string_equal(stand_in_last_launch()->arch, row[1]);
}

TEST(a_card_that_nvrtc_does_not_know_takes_its_nearest_relative) {
    const char *const rows[][2] = {{"sm_103", "sm_100"},
                                   {"sm_121", "sm_120"},
                                   {"sm_107", "sm_100"},
                                   {"sm_89", "sm_89"},
                                   {"sm_110", NULL}};
    setenv("STAND_IN_OLD_NVRTC", "1", 1);
    for (size_t i = 0; i < COUNT(rows); i++) {
        row = rows[i];
        in_process(compiles_for_the_row);
    }
    unsetenv("STAND_IN_OLD_NVRTC");
    row = (const char *[]){"sm_107", "sm_103"};
    in_process(compiles_for_the_row);
}

static void warns_once_of_merge(void) {
    const char *words = "warning: the assembler serialised the matrix products of merge for sm_90";
    assert_ok(merge_on(RAPT_CUDA, 0));
    assert_ok(merge_on(RAPT_CUDA, 0));
    assert_holds(logged(), words);
    assert_null(strstr(strstr(logged(), words) + 1, words));
    assert_int_equal(stand_in.compilations, getenv("STAND_IN_REPORT") != NULL);
}

TEST(a_serialised_kernel_is_logged_wherever_it_comes_from) {
    setenv("STAND_IN_REPORT", "(C7514) wgmma.mma_async instructions are serialized", 1);
    in_process(write_one);
    in_process(warns_once_of_merge);
    unsetenv("STAND_IN_REPORT");
    in_process(warns_once_of_merge); /* from the cache */
    setenv("RAPT_PACKS", PACK, 1);
    hide_compilers();
    in_process(warns_once_of_merge);
}

TEST(a_pack_can_be_loaded_after_a_failure) {
    in_process(write_one);
    hide_compilers();
    assert_fails(merge_on(RAPT_CUDA, 0), RAPT_NO_COMPILER, "no pack has");
    assert_ok(rapt_pack_load(PACK));
    assert_ok(merge_on(RAPT_CUDA, 0));
}

static void compiles_its_own(void) {
    assert_ok(merge_on(RAPT_CUDA, 0));
    assert_int_equal(stand_in.compilations, 1);
}

TEST(code_too_new_for_the_driver_is_passed_over) {
    in_process(write_one);
    assert_ok(rapt_pack_load(PACK));
    stand_in.driver_major = 12;
    in_process(compiles_its_own);
    hide_compilers();
    assert_fails(merge_on(RAPT_CUDA, 0), RAPT_NO_COMPILER, "only for drivers of CUDA 13 or later");
}

static bool is_padding(const rapt_pack *pack, size_t place) {
    for (size_t i = 0; i < pack->count; i++) {
        if (place - pack->index[i].offset < pack->index[i].size) return false;
    }
    return place >= sizeof *pack + pack->count * sizeof *pack->index;
}

TEST(any_changed_bit_or_length_is_found) {
    size_t size;
    write_one();
    char *data = read_file(PACK, &size);
    assert_ok(rapt_pack_check(data, size, PACK));
    for (size_t place = 0; place < size; place++) {
        assert_fails(rapt_pack_check(data, place, PACK), RAPT_FILE_ERROR, PACK);
        for (int bit = 0; bit < 8 && !is_padding((const rapt_pack *)data, place); bit++) {
            data[place] ^= (char)(1 << bit);
            assert_fails(rapt_pack_check(data, size, PACK), RAPT_FILE_ERROR, PACK);
            data[place] ^= (char)(1 << bit);
        }
    }
    free(data);
}

TEST(other_files_are_refused_by_name) {
    write_text("text",
               "name\tgroup\tpasses\tdtype\tbatch\theads_q\theads_kv\tlen_q\tlen_k\tdim_qk\n");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_fails(rapt_pack_load("text"), RAPT_FILE_ERROR, "text is not a pack");
    assert_fails(rapt_pack_load("pipe"), RAPT_FILE_ERROR, "not a regular file");
    assert_fails(rapt_pack_load("."), RAPT_FILE_ERROR, "not a regular file");
    setenv("RAPT_PACKS", "absent.pack", 1);
    assert_fails(merge_on(RAPT_CUDA, 0), RAPT_FILE_ERROR, "RAPT_PACKS: cannot read absent.pack");
}

TEST(other_versions_are_named) {
    size_t size;
    in_process(write_one);
    rapt_pack *pack = (rapt_pack *)read_file(PACK, &size);
    pack->version++;
    write_file(PACK, pack, size);
    assert_fails(rapt_pack_load(PACK), RAPT_FILE_ERROR, "has format 2, but Rapt");

    pack->version--;
    pack->sources.low++;
    for (size_t i = 0; i < pack->count; i++) pack->index[i].key.low++;
    pack->checksum = rapt_pack_index_checksum(pack);
    write_file(PACK, pack, size);
    free(pack);
    assert_ok(rapt_pack_load(PACK));
    assert_holds(logged(), PACK " is from another version of Rapt");
    assert_holds(logged(), "`rapt compile --from " PACK " -o");
    hide_compilers();
    assert_fails(merge_on(RAPT_CUDA, 0), RAPT_NO_COMPILER, PACK " is from another version");
    assert_holds(rapt_last_error(), "`rapt compile --from " PACK " -o");
}

TEST(architectures_are_read_as_people_write_them) {
    const char *const names[][3] = {
        {"sm_90a", "sm_90", "sm_90"},
        {"SM_80", "sm_80", "sm_80"},
        {"8.9", "sm_89", "sm_89"},
        {"120", "sm_120", "sm_120"},
        {"gfx90a:xnack+", "gfx90a", "gfx90a"},
        {"gfx12-generic", "gfx12-generic", "gfx1200"},
    };
    rapt_build build;
    for (size_t i = 0; i < COUNT(names); i++) {
        assert_ok(rapt_build_parse(names[i][0], &build));
        assert_string_equal(build.arch, names[i][1]);
        assert_string_equal(build.target.arch, names[i][2]);
    }
    const char *const wrong[] = {"", "sm_75", "gfx942 -fplugin=x", "gfx11-generic-and-more"};
    for (size_t i = 0; i < COUNT(wrong); i++) {
        assert_fails(rapt_build_parse(wrong[i], &build), RAPT_INVALID_ARGUMENT, "one of sm_80");
    }
}
