/* The instructions that trade words between a warp's lanes. */
#include "emulator/memory.h"

#include <string.h>

static emu_request ask(const emu_instruction *instruction, int number, uint32_t word) {
    emu_request request = {.instruction = instruction, .number = number, .words = {word}};
    emu_meet(&request);
    return request;
}

static bool pass(emu_request *first) {
    (void)first;
    return true;
}

void emu_warp_barrier(void) {
    static const emu_instruction instruction = {.name = "a warp barrier", .answer = pass};
    ask(&instruction, 0, 0);
}

static bool shuffle(emu_request *first) {
    (void)first;
    emu_request *const *lane = emu_now.warp->requests;
    int lanes = emu_now.launch->lanes;
    for (int l = 0; l < lanes; l++)
        lane[l]->words[1] = lane[lane[l]->number & (lanes - 1)]->words[0];
    return true;
}

uint32_t emu_shuffle(uint32_t x, int lane) {
    static const emu_instruction instruction = {.name = "a shuffle", .answer = shuffle};
    return ask(&instruction, lane, x).words[1];
}

static bool ballot(emu_request *first) {
    (void)first;
    emu_request *const *lane = emu_now.warp->requests;
    uint64_t votes = 0;
    for (int l = 0; l < emu_now.launch->lanes; l++) votes |= (uint64_t)lane[l]->number << l;
    for (int l = 0; l < emu_now.launch->lanes; l++) memcpy(lane[l]->words, &votes, sizeof votes);
    return true;
}

uint64_t emu_ballot(bool vote) {
    static const emu_instruction instruction = {.name = "a ballot", .answer = ballot};
    emu_request answer = ask(&instruction, vote, 0);
    return (uint64_t)answer.words[1] << 32 | answer.words[0];
}

typedef struct matrix_request {
    emu_request request;
    bool transposed, stores;
} matrix_request;

/* Lane l names row l % 8 of matrix l / 8, and holds two neighbours from row l / 4 of each. */
static bool move_matrices(emu_request *first) {
    const matrix_request *how = (matrix_request *)first;
    emu_request *const *lane = emu_now.warp->requests;
    for (int l = 0; l < 32; l++) {
        emu_check_shared(first->instruction->name, lane[l]->number, 16, 16);
        if (emu_now.launch->watched) emu_access_shared(lane[l]->number, 16, how->stores);
    }
    for (int l = 0; l < 32; l++) {
        char *row = emu.shared + lane[l]->number;
        for (int n = 0; n < 4 && !how->transposed; n++) {
            uint32_t *word = &lane[4 * (l % 8) + n]->words[l / 8];
            how->stores ? memcpy(row + 4 * n, word, 4) : memcpy(word, row + 4 * n, 4);
        }
        for (int n = 0; n < 8 && how->transposed; n++) {
            char *half = (char *)&lane[4 * n + l % 8 / 2]->words[l / 8] + 2 * (l % 2);
            how->stores ? memcpy(row + 2 * n, half, 2) : memcpy(half, row + 2 * n, 2);
        }
    }
    return true;
}

void emu_ldmatrix(uint32_t word[4], int offset, bool transposed) {
    static const emu_instruction instruction = {.name = "ldmatrix", .answer = move_matrices};
    matrix_request r = {{.instruction = &instruction, .number = offset}, transposed, false};
    emu_meet(&r.request);
    memcpy(word, r.request.words, sizeof r.request.words);
}

void emu_stmatrix(int offset, const uint32_t word[4], bool transposed) {
    static const emu_instruction instruction = {.name = "stmatrix", .answer = move_matrices};
    matrix_request r = {{.instruction = &instruction, .number = offset}, transposed, true};
    memcpy(r.request.words, word, sizeof r.request.words);
    emu_meet(&r.request);
}
