/* Packs, which are also the cache's entries. An input is tried as it is, and then as changes to a
 * valid pack whose checksums are made right again, as a faulty writer would make them. */
#include "fuzz.h"

#include "gpu/jit/pack_format.h"

static void read_pack(const void *data, size_t size) {
    rapt_pack *pack = malloc(size);
    if (size) memcpy(pack, data, size);
    bool indexed = rapt_pack_check_index(pack, size, "input") == RAPT_OK;
    bool whole = rapt_pack_check(pack, size, "input") == RAPT_OK;
    HOLDS(indexed || !whole);
    for (size_t i = 0; indexed && i < pack->count; i++) {
        rapt_binary code;
        const rapt_pack_entry *entry = &pack->index[i];
        HOLDS(rapt_pack_find(pack, entry->key) == entry);
        HOLDS(rapt_pack_code(pack, entry, "input", &code) == RAPT_OK || !whole);
        HOLDS(strlen(entry->name) < sizeof entry->name && strlen(entry->arch) < sizeof entry->arch);
    }
    free(pack);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    read_pack(data, size);

    static const rapt_recipe recipe = {.name = "kernel", .arch = "sm_90"};
    const rapt_binary binary = {.code = "some code", .size = 9};
    const rapt_pack_item items[] = {{{3, 1}, &recipe, &binary}, {{1, 2}, &recipe, &binary}};
    rapt_pack *pack;
    HOLDS(rapt_pack_build(items, 2, &pack) == RAPT_OK);
    size_t bytes = pack->size;
    for (size_t i = 0; i + 3 <= size; i += 3) {
        ((uint8_t *)pack)[(size_t)(data[i] | data[i + 1] << 8) % bytes] = data[i + 2];
    }
    if (pack->count <= (bytes - sizeof *pack) / sizeof *pack->index) {
        pack->checksum = rapt_pack_index_checksum(pack);
    }
    read_pack(pack, bytes);
    free(pack);
    return 0;
}
