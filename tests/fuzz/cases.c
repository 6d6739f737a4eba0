/* Files of cases, as far as the problems that they describe. */
#include "fuzz.h"

#include "cases/case.h"
#include "core/validate.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    case_list list = {0};
    if (case_parse_text((const char *)data, size, "input", NULL, &list) == RAPT_OK) {
        for (const attention_case *c = list.cases; c && c < list.cases + list.count; c++) {
            HOLDS(c->batch >= 0 && c->len_q >= 0 && c->len_k >= 0 && c->passes);
            rapt_problem given, read;
            rapt_pass pass = c->passes & PASS_BACKWARD ? RAPT_BACKWARD : RAPT_FORWARD;
            if (case_problem(c, RAPT_CPU, pass, &given) != RAPT_OK) continue;
            rapt_problem_read(&given, pass, RAPT_PLANNING, &read);
        }
    }
    case_list_free(&list);
    return 0;
}
