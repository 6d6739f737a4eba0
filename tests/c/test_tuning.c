/* Tuning files, and what plans take from them. */
#include "harness.h"

#include "core/validate.h"
#include "gpu/base/architectures.h"
#include "gpu/base/embedded.h"
#include "gpu/selection.h"
#include "gpu/tuning/tuning.h"

#define VERSION "rapt-tuning 1\n"
#define HEADING                                                                                    \
    "arch\tpass\ttype\tmask\tlayout\tfeatures\tdim_qk\tdim_v\tgroup\theads\tlen_q\tlen_"           \
    "k\tsettings\n"
#define FIRST "gfx942\tbwd\tfp32\tany\tpacked\tbias+dropout\t1..64\tany\t1\t9..\t0\tany\ta=1 b=-2\n"
#define SECOND                                                                                     \
    "sm_90\tfwd\t16bit\tcausal\tdense\tnone\t64\t64\t1\t5..8\t257..512\t257..512\t"                \
    "family=portable tile_k=64\n"
#define ANY_SHAPE " any any any any any any any any any any any "

static rapt_status parse(const char *text, rapt_tuning_table *table) {
    return rapt_tuning_parse(text, strlen(text), "tuned.txt", table);
}

static void assert_written_as(const rapt_tuning_table *table, const char *expected) {
    size_t size;
    assert_ok(rapt_tuning_write("written.txt", table));
    char *text = read_file("written.txt", &size);
    assert_string_equal(text, expected);
    free(text);
}

static rapt_problem normalised(rapt_problem given) {
    rapt_problem p;
    assert_ok(rapt_problem_read(&given, RAPT_FORWARD, RAPT_PLANNING, &p));
    return p;
}

TEST(files_as_people_save_them_read_as_clean_ones) {
    const char *const files[] = {
        VERSION HEADING FIRST SECOND,
        VERSION SECOND "\n\t\t\t\n# a comment\n" FIRST,
        "Tuned on our cluster, in May\n\n" VERSION HEADING FIRST VERSION HEADING SECOND,
        VERSION FIRST
        "Settings len_k len_q heads group dim_v dim_qk features layout mask type pass arch\n"
        "family=portable tile_k=64 257..512 257..512 5..8 1.0 64 64 none dense causal 16bit fwd "
        "9.0",
        VERSION "A title\n" HEADING SECOND FIRST,
        "\xef\xbb\xbfRapt-Tuning,1,,,\r\n,,,,\r\n"
        "GFX942,Bwd,FP32,Any,Packed,Dropout+Bias,1..64,any,1,9..,0,any,\"A=1, B=-2\"\r\n"
        "\"sm_90a\";fwd;16bit;causal;dense;none;64;64;1;5..8;257..512;257..512;"
        "tile_k = 64\xc2\xa0"
        "family=portable # 4% faster\r",
    };
    for (size_t i = 0; i < COUNT(files); i++) {
        rapt_tuning_table table = {0};
        assert_ok(parse(files[i], &table));
        assert_written_as(&table, VERSION HEADING FIRST SECOND);
        rapt_tuning_free(&table);
    }
}

TEST(a_fault_names_its_line_and_adds_nothing) {
    const char *const files[][2] = {
        {"", "tuned.txt is not a tuning file"},
        {"rapt-tuning 2\n", "line 1: the format is \"2\""},
        {HEADING FIRST, "line 1: the table must come after"},
        {VERSION "arch type len_q\n", "line 2: the column pass is missing"},
        {VERSION "arch len_q gain\n", "\"gain\" is not a column"},
        {VERSION "arch len_q arch\n", "the column arch comes twice"},
        {VERSION FIRST "total", "line 3: the architecture \"total\""},
        {VERSION FIRST "\r\n" FIRST, "line 4: an earlier line has the same class"},
        {VERSION FIRST "sm_70" ANY_SHAPE "a=1", "line 3: the architecture \"sm_70\""},
        {VERSION "sm_90 up", "pass is \"up\", but must be any or one of: fwd bwd"},
        {VERSION "sm_90 fwd any any any bias+", "features is \"bias+\""},
        {VERSION "sm_90 fwd any any any any 9..3", "dim_qk is \"9..3\""},
        {VERSION "sm_90 fwd any any any any 2147483648", "dim_qk is \"2147483648\""},
        {VERSION "sm_90 fwd any any any any 1.024", "dim_qk is \"1.024\""},
        {VERSION "sm_90 any any any any any any any any any 1,024 any a=1",
         "\"any\" is a cell too many"},
        {VERSION "sm_90 any any any any any any any any any any a=1", "it has 11 cells"},
        {VERSION "sm_90" ANY_SHAPE, "has no settings"},
        {VERSION "sm_90" ANY_SHAPE "tile_k=64)", "32-bit whole number"},
    };
    rapt_tuning_table table = {0};
    assert_ok(parse(VERSION SECOND, &table));
    for (size_t i = 0; i < COUNT(files); i++) {
        assert_fails(parse(files[i][0], &table), RAPT_FILE_ERROR, files[i][1]);
    }
    assert_fails(rapt_tuning_parse("\xff\xfer\0a\0", 6, "", &table), RAPT_FILE_ERROR, "as UTF-8");
    assert_written_as(&table, VERSION HEADING SECOND);
    rapt_tuning_free(&table);
}

TEST(a_tuner_records_merges_and_prunes_classes) {
    rapt_problem p = normalised(plain_problem(RAPT_CUDA, 2, 300));
    rapt_tuning_entry entry = rapt_tuning_class("sm_90", &p, RAPT_FORWARD);
    rapt_tuning_table table = {0};
    assert_ok(rapt_settings_parse("stages=9", &entry.settings));
    assert_ok(rapt_tuning_put(&table, &entry));
    assert_ok(parse(VERSION SECOND FIRST, &table));
    assert_written_as(&table, VERSION HEADING FIRST SECOND);
    assert_null(rapt_tuning_cover(&table, rapt_tuning_get(&table, &entry)));

    assert_ok(parse(VERSION "sm_90" ANY_SHAPE "wide=1", &table));
    const rapt_tuning_entry *own = rapt_tuning_get(&table, &entry);
    assert_string_equal(rapt_tuning_cover(&table, own)->settings.numbers[0].name, "wide");
    rapt_tuning_remove(&table, (size_t)(own - table.entries));
    assert_null(rapt_tuning_get(&table, &entry));
    assert_int_equal(table.count, 2);
    rapt_tuning_free(&table);
}

TEST(the_built_in_tables_are_in_canonical_form) {
    rapt_tuning_table table = {0};
    assert_ok(rapt_tuning_read_built_in(&table));
    rapt_tuning_free(&table);
    for (const rapt_embedded *file = rapt_embedded_tuning; file->name; file++) {
        assert_ok(parse(file->start, &table));
        assert_written_as(&table, file->start);
        rapt_tuning_free(&table);
    }
}

static int row_for(const char *arch, rapt_problem given) {
    rapt_build build;
    const rapt_tuning_entry *entry;
    rapt_problem p = normalised(given);
    assert_ok(rapt_build_parse(arch, &build));
    assert_ok(rapt_tuning_find(&build.target, &p, RAPT_FORWARD, &entry));
    rapt_settings settings = entry ? entry->settings : (rapt_settings){0};
    return rapt_setting(&settings, "row", 0);
}

TEST(the_narrowest_entry_of_the_nearest_card_wins) {
    write_text("tuned.txt",
               VERSION "sm_100" ANY_SHAPE "row=1\n"
                       "sm_100 fwd 16bit causal any none 64 any any any 100..999 any row=2\n"
                       "sm_103 any any any any softcap any any any any any any row=3\n");
    setenv("RAPT_TUNING", "tuned.txt", 1);
    rapt_problem capped = plain_problem(RAPT_CUDA, 1, 300);
    capped.softcap = 30;
    assert_int_equal(row_for("sm_100", plain_problem(RAPT_CUDA, 1, 99)), 1);
    assert_int_equal(row_for("sm_100", plain_problem(RAPT_CUDA, 1, 100)), 2);
    assert_int_equal(row_for("sm_103", plain_problem(RAPT_CUDA, 1, 999)), 2);
    assert_int_equal(row_for("sm_100", capped), 1);
    assert_int_equal(row_for("sm_103", capped), 3);
    assert_int_equal(row_for("sm_120", capped), 0);
}

static const char *family_for(uint64_t flags, const char *kernels) {
    rapt_problem given = plain_problem(RAPT_CUDA, 2, 3000);
    given.flags = flags;
    rapt_problem p = normalised(given);
    rapt_build build;
    rapt_settings settings;
    rapt_selection selection;
    assert_ok(rapt_build_parse("sm_90", &build));
    assert_ok(rapt_settings_parse(kernels, &settings));
    assert_ok(rapt_select(&build.target, &p, RAPT_FORWARD, &settings, &selection));
    assert_ok(rapt_settings_all_taken(&settings, "it"));
    return selection.family->name;
}

TEST(an_entry_steers_a_plan_unless_the_caller_does) {
    write_text("tuned.txt",
               VERSION "sm_90 any any causal any any any any any any any any family=portable\n"
                       "sm_90 any any none any any any any any any any any family=portable x=1\n");
    setenv("RAPT_TUNING", "tuned.txt", 1);
    assert_string_equal(family_for(RAPT_CAUSAL, ""), "portable");
    assert_string_equal(family_for(RAPT_CAUSAL, "tuned=1"), "portable");
    assert_string_equal(family_for(RAPT_CAUSAL, "tuned=0"), "hopper");
    assert_string_equal(family_for(RAPT_CAUSAL, "family=hopper"), "hopper");
    assert_string_equal(family_for(RAPT_INVARIANT, ""), family_for(RAPT_INVARIANT, "tuned=0"));
    assert_string_equal(logged(), "");

    assert_string_equal(family_for(0, ""), "hopper");
    assert_holds(logged(), "a tuning entry for sm_90 was not used: kernels sets x=1");
}

TEST(a_bad_file_fails_the_plan) {
    rapt_problem p = plain_problem(RAPT_CUDA, 2, 300);
    setenv("RAPT_TUNING", "tuned.txt", 1);
    assert_fails(plan_and_run(&p, RAPT_FORWARD), RAPT_FILE_ERROR, "RAPT_TUNING: cannot read");
    write_text("tuned.txt", VERSION "sm_90 sideways");
    assert_fails(plan_and_run(&p, RAPT_FORWARD), RAPT_FILE_ERROR, "tuned.txt, line 2: pass is");
}
