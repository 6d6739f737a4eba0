/* Packs from Rapt 0.1.0 do not list their cases, but a kernel's name gives its types, padded head
 * dims, options and tiling. This reads names as that version wrote them, so it stays as it is when
 * today's names change.
 *
 * A name does not tell which sizes the kernel served, so it asks for every size. It also asks for
 * its own tiling, which the user's settings or tuning file may have chosen. */
#include "compile/compile.h"

#include "cases/support.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define NAME_LIMIT 95 /* longer names were cut */
#define TEXT_BYTES 400
#define TYPE "%9[a-z0-9]"

typedef struct old_kernel {
    const char *family; /* null for a side kernel, whose keys join those of the main ones */
    bool backward;
    char type[10], kv_type[10]; /* a side kernel's are empty if it goes with any */
    char keys[TEXT_BYTES];
    char own_keys[TEXT_BYTES], own_settings[TEXT_BYTES]; /* to get this very tiling */
} old_kernel;

__attribute__((format(printf, 2, 3))) static void add(char *text, const char *format, ...) {
    char item[TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(item, sizeof item, format, arguments);
    va_end(arguments);
    rapt_append(text, TEXT_BYTES, " ", item);
}

/* Copies the type that follows `label`, if there is one. Hopper's run into the next word. */
static bool type_after(const char *name, const char *label, char type[10]) {
    static const char *const types[] = {"fp32", "fp16", "bf16", "e4m3fnuz", "e4m3"};
    const char *at = strstr(name, label);
    for (int i = 0; at && i < LENGTH_OF(types); i++) {
        if (strncmp(at + strlen(label), types[i], strlen(types[i])) != 0) continue;
        snprintf(type, 10, "%s", types[i]);
        return true;
    }
    return false;
}

static void add_type(old_kernel *k, const char *name, const char *label, const char *key) {
    char type[10];
    if (type_after(name, label, type)) add(k->keys, "%s=%s", key, type);
}

/* The words for options, in all three families. */
static void add_options(old_kernel *k, const char *name) {
    static const char *const options[][3] = {
        {"_softcap", "-cap", "softcap=30"},
        {"_alibi", "-alibi", "alibi=H"},
        {"_bias", "-bias", "bias=1xHxQxK"},
        {"_masks", "-mask", "bool_mask=1x1xQxK"},
        {"_dropout", "-drop", "dropout=0.1"},
        {"_paged", "-paged", "page=16"},
        {"_max", "-max", "outputs=max_logit"},
        {"_sinks", NULL, "sinks=H"},
        {NULL, "-blocks", "block_mask=1x1xQxK"},
        {NULL, "-qv", "qv"},
        {NULL, "-vink", "v_in_k"},
        {"_ordered", NULL, "deterministic"},
    };
    for (int i = 0; i < LENGTH_OF(options); i++) {
        const char *word = options[i][strcmp(k->family, "hopper") != 0];
        if (word && strstr(name, word)) add(k->keys, "%s", options[i][2]);
    }
    add_type(k, name, strcmp(k->family, "portable") ? "bias-" : "bias.", "bias_type");
}

static void start(old_kernel *k, const char *family, const char *name, int dim_qk, int dim_v) {
    k->family = family;
    if (!k->kv_type[0]) memcpy(k->kv_type, k->type, sizeof k->type);
    add(k->keys, "passes=%s dtype=%s kv_type=%s dim_qk=%d dim_v=%d", k->backward ? "bwd" : "fwd",
        k->type, k->kv_type, dim_qk, dim_v);
    add_options(k, name);
}

/* NOLINTBEGIN(cert-err34-c): a number that is out of range is refused with the request. */

/* Returns what follows a Hopper name's head dims, or null. */
static const char *start_hopper(old_kernel *k, const char *name) {
    for (const char *at = name; (at = strstr(at + 1, "_d"));) {
        int dim_qk, dim_v, length;
        if (sscanf(at, "_d%4dv%4d%n", &dim_qk, &dim_v, &length) != 2) continue;
        start(k, "hopper", name, dim_qk, dim_v);
        return at + length;
    }
    return NULL;
}

static bool read_hopper_forward(old_kernel *k, const char *name) {
    const char *tiling = start_hopper(k, name);
    int consumers, tile_k, stages, buffers, staged_out, turns;
    if (!tiling || sscanf(tiling, "_w%4dk%4ds%4dq%4do%4dt%4d", &consumers, &tile_k, &stages,
                          &buffers, &staged_out, &turns) != 6) {
        return false;
    }
    add_type(k, name, "sinks-", "sinks_type");
    add_type(k, name, "_to_", "out_type");
    add(k->own_settings,
        "consumers=%d tile_k=%d stages=%d q_buffers=%d staged_out=%d turns=%d staged_bias=%d",
        consumers, tile_k, stages, buffers, staged_out, turns, !!strstr(name, "_staged"));
    int carry_steps = 0;
    if (strcmp(k->type, "e4m3") != 0) return true;
    sscanf(strrchr(name, 'a'), "a%5d", &carry_steps);
    if (carry_steps) add(k->own_settings, "carry_keys=%d", carry_steps * tile_k);
    if (!carry_steps) add(k->keys, "fast_accumulate");
    return true;
}

static bool read_hopper_backward(old_kernel *k, const char *name) {
    const char *tiling = start_hopper(k, name);
    int tile_q, stages, pairs, buffers, hold, dk_first, early_steps;
    if (!tiling || sscanf(tiling, "_q%4d", &tile_q) != 1) return false;
    add(k->own_settings, "query_blocks=%d", tile_q / 64);
    if (strstr(name, "_dbias")) {
        add(k->own_settings, "bias_tiles=1");
        return true;
    }
    if (sscanf(tiling, "_q%*4ds%4dk%4db%4dh%4df%4de%4d", &stages, &pairs, &buffers, &hold,
               &dk_first, &early_steps) != 6) {
        return false;
    }
    /* dV alone runs beside the kernel of the other two, which takes the settings. */
    bool beside = strstr(name, "_beside");
    char grads[32] = "";
    if (beside || strstr(name, "_dq")) rapt_append(grads, sizeof grads, "/", "d_q");
    if (beside || strstr(name, "_dk")) rapt_append(grads, sizeof grads, "/", "d_k");
    if (strstr(name, "_dv")) rapt_append(grads, sizeof grads, "/", "d_v");
    if (grads[0]) add(k->keys, "grads=%s", grads);
    add(k->own_settings, "values_alone=%d staged_bias=%d", beside, !!strstr(name, "_staged"));
    if (beside) return true;
    add(k->own_settings,
        "stages=%d kv_pairs=%d ds_buffers=%d hold=%d dk_first=%d early_steps=%d ordered=%d", stages,
        pairs, buffers, hold, dk_first, early_steps, !!strstr(name, "_ordered"));
    return true;
}

static bool read_decode(old_kernel *k, const char *name) {
    const char *sizes = strstr(name, "-d");
    int dim_qk, dim_v, tile_q, tile_k, side_warps, stages, blocks;
    char kind, label[16];
    if (!sizes || sscanf(sizes, "-d%4dx%4d-%4dx%4d-%c%4ds%4db%4d", &dim_qk, &dim_v, &tile_q,
                         &tile_k, &kind, &side_warps, &stages, &blocks) != 8) {
        return false;
    }
    snprintf(label, sizeof label, "-%s-", k->type);
    type_after(name, label, k->kv_type);
    start(k, "decode", name, dim_qk, dim_v);
    add(k->keys, "len_q=1 len_k=4096");
    add_type(k, name, "-to-", "out_type");
    add(k->own_settings, "warpgroups=%d tile_q=%d side_warps=%d tile_k=%d stages=%d blocks=%d",
        kind == 'g', tile_q, side_warps, tile_k, stages, blocks);
    return true;
}

static void add_portable_layout(old_kernel *k, const char *name) {
    /* A split kernel writes parts in fp32, whatever the output is like. Results in fp32 were always
     * written as for any layout, so the word then says nothing of the strides. */
    bool split = strstr(name, "-split"), in_fp32 = split || strstr(name, "-out.fp32");
    bool any_in = strstr(name, "-anyin"), any_out = strstr(name, "-anyout") && !in_fp32;
    if (!split) add_type(k, name, "-out.", "out_type");
    if (split) add(k->own_keys, "splits=2");
    if (any_in || any_out) add(k->keys, "layout=strided");
    if (any_in != any_out) add(k->keys, "layout_of=%s", any_in ? "q/k" : "out/d_q/d_k/d_v");
}

static bool read_portable(old_kernel *k, const char *name) {
    char role[10];
    int dim_qk, dim_v, rows, columns, row_warps, column_warps, chunk = 0, occupancy = 1;
    if (sscanf(name, "portable-" TYPE "-" TYPE "-d%4dx%4d-%4dx%4d-w%4dx%4d", role, k->type, &dim_qk,
               &dim_v, &rows, &columns, &row_warps, &column_warps) != 8 ||
        row_warps < 1 || column_warps < 1) {
        return false;
    }
    k->backward = strcmp(role, "fwd") != 0;
    type_after(name, "-kv.", k->kv_type);
    /* Chunks pad a head dim past the widest that there is. */
    start(k, "portable", name, (int)smaller(dim_qk, k->backward ? 512 : 576),
          (int)smaller(dim_v, 512));
    add_type(k, name, "-do.", "d_out_type");
    if (strstr(name, "-var")) add(k->own_keys, "lengths_k=1024");
    if (!strcmp(role, "dbias")) {
        add(k->keys, "grads=d_bias");
        return true;
    }
    add_portable_layout(k, name);
    if (!strcmp(role, "bwd")) add(k->keys, "grads=d_q/d_k/d_v");
    if (!strcmp(role, "dkv")) add(k->keys, "grads=d_k/d_v");
    /* It was regular only where chunks kept it from making dQ too. */
    if (!strcmp(role, "dkv") && !strstr(name, "-var")) add(k->own_keys, "grads=d_q/d_k/d_v");
    if (!strcmp(role, "dq")) add(k->keys, "grads=d_q");
    if (strstr(name, "-chunk")) sscanf(strstr(name, "-chunk"), "-chunk%4d", &chunk);
    if (strstr(name, "-occ")) sscanf(strstr(name, "-occ"), "-occ%4d", &occupancy);
    add(k->own_settings,
        "chunk=%d row_warps=%d column_warps=%d row_blocks=%d column_blocks=%d stages=%d hold=%d "
        "occupancy=%d",
        chunk, row_warps, column_warps, rows / 16 / row_warps, columns / 16 / column_warps,
        1 + !!strstr(name, "-2stage"), !!strstr(name, "-hold"), occupancy);
    return true;
}

/* NOLINTEND(cert-err34-c) */

/* Its keys stay empty if the main kernels bring it anyway. */
static bool read_side(old_kernel *k, const char *name) {
    static const char *const plain[] = {
        "fill",           "merge",           "tile-map", "decode-join", "hopper_transpose",
        "hopper_finish_", "portable-combine"};
    char bare[TEXT_BYTES], out[10], d_out[10];
    const char *var = strstr(name, "-var");
    snprintf(bare, sizeof bare, "%.*s%s", var ? (int)(var - name) : 0, name, var ? var + 4 : name);
    k->backward = !!strstr(name, "prepare") || strstr(name, "finish") || strstr(name, "gradient");
    if (!strcmp(name, "probs")) {
        add(k->keys, "outputs=probs");
    } else if (!strcmp(name, "sink_gradient")) {
        add(k->keys, "sinks=H grads=d_q/d_k/d_v/d_sinks");
    } else if (sscanf(name, "append_" TYPE "_to_" TYPE, k->type, k->kv_type) == 2) {
        add(k->keys, "append=1 lengths_k=1000%s", strstr(name, "rotary") ? " rotary=2" : "");
    } else if (sscanf(name, "hopper_prepare_" TYPE "_" TYPE, k->type, out) == 2) {
        if (strcmp(out, k->type) != 0) add(k->keys, "out_type=%s", out);
    } else if (sscanf(bare, "portable-prepare-" TYPE "-" TYPE "-" TYPE, k->type, out, d_out) == 3) {
        if (strcmp(out, k->type) != 0) add(k->keys, "out_type=%s", out);
        if (strcmp(d_out, k->type) != 0) add(k->keys, "d_out_type=%s", d_out);
    } else if (sscanf(bare, "portable-finish-" TYPE, out) == 1) {
        if (!strcmp(out, "fp32")) add(k->keys, "grad_type=fp32");
    } else {
        int i = 0;
        while (i < LENGTH_OF(plain) && strstr(name, plain[i]) != name) i++;
        return i < LENGTH_OF(plain);
    }
    return true;
}

static bool read_name(old_kernel *k, const char *name) {
    if (read_side(k, name)) return true;
    *k = (old_kernel){0};
    if (type_after(name, "hopper_forward_", k->type)) return read_hopper_forward(k, name);
    if (type_after(name, "decode-", k->type)) return read_decode(k, name);
    k->backward =
        type_after(name, "hopper_backward_", k->type) || type_after(name, "hopper_dbias_", k->type);
    return k->backward ? read_hopper_backward(k, name) : read_portable(k, name);
}

/* A request is written once, however many names lead to it. */
typedef struct reading {
    const rapt_pack *pack;
    old_kernel *sides; /* for each entry */
    const char *arch;
    bool guessing; /* at the end of a name, so the problem may be one that is refused */
    FILE *lines;
    rapt_digest *written;
    int64_t count;
} reading;

static void write_once(reading *r, request_scope scope, const char *keys, const char *settings) {
    rapt_digest digest = rapt_digest_of(&scope, sizeof scope);
    rapt_digest_add_text(&digest, r->arch);
    rapt_digest_add_text(&digest, keys);
    rapt_digest_add_text(&digest, settings);
    for (int64_t i = 0; i < r->count; i++) {
        if (!rapt_digest_compare(r->written[i], digest)) return;
    }
    r->written = reallocate(r->written, r->count + 1, sizeof digest);
    r->written[r->count++] = digest;
    request_write(r->lines, &(request){r->arch, scope, "a kernel of the old pack", keys, settings});
}

static bool goes_with(const old_kernel *side, const old_kernel *k) {
    return !side->family && side->keys[0] && side->backward == k->backward &&
           (!side->type[0] || !strcmp(side->type, k->type)) &&
           (!side->kv_type[0] || !strcmp(side->kv_type, k->kv_type));
}

static bool same_arch(const char *entry_arch, const char *arch) {
    rapt_build build;
    return !rapt_build_parse(entry_arch, &build) && !strcmp(build.arch, arch);
}

/* Portable kernels took sinks of any type without saying so. The Hopper kernels, which have since
 * taken over small pages and fp8 caches, compile that type in. */
static void write_unnamed_sinks(reading *r, const old_kernel *k, const char *name) {
    static const char *const types[] = {"fp32", "fp16", "bf16"};
    bool moved = !strcmp(r->arch, "sm_90") && !strcmp(k->family, "portable") &&
                 (strstr(name, "-paged") || strstr(name, "-kv."));
    for (int i = 0; moved && strstr(name, "-var") && i < LENGTH_OF(types); i++) {
        char keys[2 * TEXT_BYTES];
        snprintf(keys, sizeof keys, "%s sinks=H sinks_type=%s", k->keys, types[i]);
        write_once(r, SCOPE_GUESS, keys, "");
    }
}

static bool write_requests(reading *r, const char *name) {
    old_kernel k = {0};
    if (!read_name(&k, name)) return false;
    if (!k.family) return true;
    /* The problem may have moved to another family, or the user may have held it to this one. */
    char keys[3 * TEXT_BYTES] = "", settings[TEXT_BYTES] = "";
    add(settings, "family=%s", k.family);
    write_once(r, r->guessing ? SCOPE_GUESS : SCOPE_KIND, k.keys, "");
    write_once(r, SCOPE_GUESS, k.keys, settings);
    write_unnamed_sinks(r, &k, name);

    add(settings, "%s", k.own_settings);
    snprintf(keys, sizeof keys, "%s %s", k.keys, k.own_keys);
    write_once(r, SCOPE_KERNEL, keys, settings);
    /* A side kernel may have one form for regular problems and another for the rest. */
    for (size_t i = 0; i < 2 * r->pack->count; i++) {
        const old_kernel *side = &r->sides[i / 2];
        if (!goes_with(side, &k) || !same_arch(r->pack->index[i / 2].arch, r->arch)) continue;
        snprintf(keys, sizeof keys, "%s %s %s", k.keys, i % 2 ? "lengths_k=1024" : "", side->keys);
        write_once(r, SCOPE_KERNEL, keys, settings);
    }
    return true;
}

/* The words that may end a long name, in order. Each is optional, and has one or more forms. */
static const char *const hopper_forward_end[] = {"_staged",
                                                 "_paged",
                                                 "_max",
                                                 "_sinks-fp32|_sinks-fp16|_sinks-bf16",
                                                 "_to_fp32|_to_fp16|_to_bf16",
                                                 "a0|a8",
                                                 NULL};
static const char *const hopper_backward_end[] = {"_beside", "_ordered", "_staged", NULL};
static const char *const portable_end[] = {"-2stage", "-hold", "-anyin", "-anyout", "-var",
                                           "-paged",  "-qv",   "-mask",  "-cap",    "-alibi",
                                           "-drop",   "-max",  "-split", NULL};

/* Asks for every whole name that starts with `cut`, and that is `stem` and some of the words. */
static bool write_endings(reading *r, const char *cut, const char *stem, const char *const *words) {
    if (strncmp(stem, cut, strnlen(stem, NAME_LIMIT)) != 0) return false;
    if (!*words) return strlen(stem) >= NAME_LIMIT && write_requests(r, stem);
    bool found = write_endings(r, cut, stem, words + 1);
    for (const char *form = *words; *form; form += *form == '|') {
        char longer[TEXT_BYTES];
        int length = (int)strcspn(form, "|");
        snprintf(longer, sizeof longer, "%s%.*s", stem, length, form);
        found |= write_endings(r, cut, longer, words + 1);
        form += length;
    }
    return found;
}

static bool write_cut_name(reading *r, const char *cut) {
    const char *const *words = strstr(cut, "hopper_forward") ? hopper_forward_end
                               : strstr(cut, "hopper")       ? hopper_backward_end
                                                             : portable_end;
    for (int length = 1; length <= NAME_LIMIT; length++) {
        char stem[TEXT_BYTES];
        snprintf(stem, sizeof stem, "%.*s", length, cut);
        if (write_endings(r, cut, stem, words)) return true;
    }
    return false;
}

static rapt_status write_entry(reading *r, const rapt_pack_entry *entry) {
    rapt_build build;
    RAPT_TRY(rapt_build_parse(entry->arch, &build));
    r->arch = build.arch;
    /* Every pack serves a problem with no keys, which takes no main kernel. */
    write_once(r, SCOPE_KERNEL, "passes=fwd len_k=0", "");
    r->guessing = strlen(entry->name) == NAME_LIMIT;
    bool read = r->guessing ? write_cut_name(r, entry->name) : write_requests(r, entry->name);
    r->arch = NULL;
    RAPT_REQUIRE(read, "it does not list its cases, and no release had a kernel named \"%s\"",
                 entry->name);
    return RAPT_OK;
}

rapt_status requests_of_names(const rapt_pack *pack, FILE *lines) {
    reading r = {pack, allocate((int64_t)pack->count, sizeof *r.sides), .lines = lines};
    for (size_t i = 0; i < pack->count; i++) read_side(&r.sides[i], pack->index[i].name);
    rapt_status status = RAPT_OK;
    for (size_t i = 0; i < pack->count && !status; i++) status = write_entry(&r, &pack->index[i]);
    free(r.sides);
    free(r.written);
    return status;
}
