/* Reads a function, and emits its operations as it goes. Both sides of a branch are emitted, and
 * what they assign or return is selected. A loop's text is read once for each pass. */
#include "core/function/builtins.h"
#include "core/function/tokens.h"

#include <string.h>

#define MOST_LOCALS 1024
#define MOST_DEPTH 64
#define MOST_PASSES 256

#define SPELT(token) (token).length, (token).start

/* The conditions under which the text being read runs. */
typedef struct path {
    rapt_value all;
    rapt_value known; /* leaves out those that depend on the score, to tell if a read happens */
} path;

typedef struct local {
    rapt_token name;
    rapt_kind kind;
    bool constant;
    rapt_value value, declared_under;
} local;

typedef struct parser {
    rapt_reader in;
    rapt_program *f;
    const rapt_problem *problem;
    bool is_mask, has_result;
    path path;
    rapt_value running; /* it has not returned */
    rapt_value result, faults;
    uint64_t used;
    int depth, local_count, scope; /* `scope` is the first local of the innermost block */
    local locals[MOST_LOCALS];
} parser;

#define EMIT(code, a, b) rapt_emit(p->f, RAPT_OP_##code, a, b, 0)
#define SELECT(condition, a, b) rapt_emit(p->f, RAPT_OP_SELECT, condition, a, b)
#define FAIL(token, ...) (rapt_reader_fail(&p->in, token, __VA_ARGS__), 0)

static const rapt_operation *operation(const parser *p, rapt_value a) {
    return &p->f->operations[a];
}

static rapt_token take(parser *p) {
    rapt_token taken = p->in.token;
    if (p->f->overflowed) (void)FAIL(taken, "the function is too long");
    rapt_reader_advance(&p->in);
    return taken;
}

static bool accept(parser *p, const char *spelling) {
    if (!rapt_token_is(p->in.token, spelling)) return false;
    take(p);
    return true;
}

static int unexpected(parser *p, const char *wanted) {
    rapt_token t = p->in.token;
    if (t.kind == RAPT_TOKEN_END) return FAIL(t, "expected %s, but the text ends", wanted);
    return FAIL(t, "expected %s, but found \"%.*s\"", wanted, SPELT(t));
}

static void expect(parser *p, char sign) {
    if (!accept(p, (char[]){sign, 0})) unexpected(p, (char[]){'\'', sign, '\'', 0});
}

static bool descend(parser *p) {
    return ++p->depth <= MOST_DEPTH || FAIL(p->in.token, "this is nested over %d deep", MOST_DEPTH);
}

/* Narrows the path, and returns the old one. */
static path branch(parser *p, rapt_value condition) {
    path before = p->path;
    p->path.all = EMIT(AND, before.all, condition);
    if (!(operation(p, condition)->depends & RAPT_ON_SCORE))
        p->path.known = EMIT(AND, before.known, condition);
    return before;
}

/* ---- Names ---- */

static const char *const type_names[] = {
    [RAPT_KIND_TRUTH] = "bool", [RAPT_KIND_INT] = "int", [RAPT_KIND_FLOAT] = "float", NULL};
static const char *const input_names[] = {"score", "b", "h", "q_idx", "kv_idx", NULL};
static const char *const keywords[] = {"if",    "else",     "for", "return", "const", "true",
                                       "false", "INFINITY", "NAN", "size",   NULL};
static const char *const missing[] = {"while",  "do",    "break",    "continue", "goto",
                                      "switch", "case",  "unsigned", "long",     "double",
                                      "char",   "short", "struct",   "sizeof",   NULL};

static int place_in(const char *const *list, rapt_token t) {
    for (int i = 0; list[i]; i++) {
        if (rapt_token_is(t, list[i])) return i;
    }
    return -1;
}

static bool is_reserved(rapt_token t) {
    return place_in(type_names, t) >= 0 || place_in(keywords, t) >= 0 || place_in(missing, t) >= 0;
}

bool rapt_is_free_name(const char *name) {
    rapt_token t = {.start = name, .length = rapt_name_length(name)};
    return t.length && !name[t.length] && t.length <= RAPT_MAX_NAME_BYTES && !is_reserved(t) &&
           place_in(input_names, t) < 0;
}

static local *find_local(parser *p, rapt_token name) {
    for (int i = p->local_count - 1; i >= 0; i--) {
        const rapt_token *own = &p->locals[i].name;
        if (own->length == name.length && !memcmp(own->start, name.start, (size_t)name.length))
            return &p->locals[i];
    }
    return NULL;
}

static int find_tensor(parser *p, rapt_token name) {
    for (int i = 0; i < p->problem->captured_count; i++) {
        if (!rapt_token_is(name, p->problem->captured[i].name)) continue;
        p->used |= UINT64_C(1) << i;
        return i;
    }
    return -1;
}

/* A function of floats may be spelt with C's final f. */
static const rapt_builtin *find_builtin(rapt_token t, bool is_binary) {
    rapt_token shorter = t;
    shorter.length -= t.length && t.start[t.length - 1] == 'f';
    for (const rapt_builtin *b = rapt_builtins; b->spelling; b++) {
        bool spelt = rapt_token_is(t, b->spelling) ||
                     (b->takes == RAPT_TAKES_FLOATS && rapt_token_is(shorter, b->spelling));
        if (spelt && (b->precedence > 0) == is_binary) return b;
    }
    return NULL;
}

/* ---- Expressions ---- */

static rapt_value expression(parser *p);

static bool is_float(const parser *p, rapt_value a) {
    return operation(p, a)->kind == RAPT_KIND_FLOAT;
}

static rapt_value truth_of(parser *p, rapt_value a) {
    return rapt_emit_as(p->f, RAPT_KIND_TRUTH, a);
}

static rapt_value apply(parser *p, rapt_token at, const rapt_builtin *b, rapt_value x,
                        rapt_value y) {
    if (b->takes == RAPT_TAKES_INTS && (is_float(p, x) || is_float(p, y)))
        return FAIL(at, "\"%s\" takes ints, but is given a float", b->spelling);
    return rapt_apply(p->f, b, x, y);
}

/* Sets a bit of the faults, if this text runs and `bad` holds. */
static void add_fault(parser *p, rapt_value bad, int bit) {
    bad = EMIT(AND, bad, p->path.known);
    if (!(operation(p, p->running)->depends & RAPT_ON_SCORE)) bad = EMIT(AND, bad, p->running);
    p->faults = EMIT(OR, p->faults, SELECT(bad, rapt_emit_int(p->f, 1 << bit), 0));
}

static rapt_value read_tensor(parser *p, rapt_token name, int tensor) {
    rapt_value indices[4] = {0}, bad;
    int axes = p->f->axes[tensor], count = 0;
    for (; count < axes && accept(p, "["); count++) {
        rapt_token at = p->in.token;
        indices[count] = expression(p);
        if (is_float(p, indices[count])) return FAIL(at, "an index must be an int, not a float");
        if (operation(p, indices[count])->depends & RAPT_ON_SCORE)
            return FAIL(at, "an index cannot depend on the score");
        expect(p, ']');
    }
    if (count < axes || rapt_token_is(p->in.token, "["))
        return FAIL(name, "\"%.*s\" takes %d indices, each in its own []", SPELT(name), axes);
    rapt_value value = rapt_emit_load(p->f, tensor, indices, &bad);
    add_fault(p, bad, tensor);
    return value;
}

static rapt_value size_of_axis(parser *p) {
    int tensor = find_tensor(p, p->in.token);
    if (tensor < 0) return unexpected(p, "a captured tensor");
    take(p);
    expect(p, ',');
    rapt_token axis = take(p);
    if (axis.kind != RAPT_TOKEN_INT || (uint32_t)axis.integer >= (uint32_t)p->f->axes[tensor])
        return FAIL(axis, "the axis must be a number under %d", p->f->axes[tensor]);
    expect(p, ')');
    return rapt_emit_input(p->f, RAPT_OP_EXTENT, RAPT_KIND_INT,
                           (uint32_t)(4 * tensor + axis.integer));
}

/* fits(i, x) is i, where x is the same formula in floats. The margin covers x's rounding. */
static rapt_value checked_int(parser *p, rapt_token name) {
    rapt_value value = rapt_emit_as(p->f, RAPT_KIND_INT, expression(p));
    expect(p, ',');
    rapt_value size = EMIT(F_ABS, rapt_emit_as(p->f, RAPT_KIND_FLOAT, expression(p)), 0);
    expect(p, ')');
    if (operation(p, size)->depends & RAPT_ON_SCORE)
        return FAIL(name, "an int of 64 bits cannot depend on the score");
    add_fault(p, EMIT(F_LESS, rapt_emit_float(p->f, 0x1.fffp30f), size), RAPT_OVERFLOW_BIT);
    return value;
}

static rapt_value call(parser *p, rapt_token name) {
    if (rapt_token_is(name, "fits")) return checked_int(p, name);
    if (rapt_token_is(name, "size")) return size_of_axis(p);
    const rapt_builtin *builtin = find_builtin(name, false);
    if (!builtin) return FAIL(name, "there is no function \"%.*s\"", SPELT(name));
    rapt_value arguments[2] = {0};
    for (int n = 0; n < builtin->count; n++) {
        if (n) expect(p, ',');
        arguments[n] = expression(p);
    }
    expect(p, ')');
    return apply(p, name, builtin, arguments[0], arguments[1]);
}

static rapt_value named(parser *p) {
    rapt_token name = take(p);
    if (place_in(missing, name) >= 0)
        return FAIL(name, "the language has no \"%.*s\"", SPELT(name));
    if (accept(p, "(")) return call(p, name);
    if (rapt_token_is(name, "true") || rapt_token_is(name, "false"))
        return rapt_emit_int(p->f, rapt_token_is(name, "true"));
    if (rapt_token_is(name, "INFINITY")) return rapt_emit_float(p->f, RAPT_INFINITY);
    if (rapt_token_is(name, "NAN")) return rapt_emit_float(p->f, RAPT_NAN);
    const local *variable = find_local(p, name);
    if (variable) return variable->value;
    int tensor = find_tensor(p, name);
    if (tensor >= 0) return read_tensor(p, name, tensor);
    for (int i = 0; i < p->problem->number_count; i++) {
        const rapt_number *number = &p->problem->numbers[i];
        if (!rapt_token_is(name, number->name)) continue;
        p->used |= UINT64_C(1) << (RAPT_MAX_CAPTURED + i);
        rapt_kind kind = number->type == RAPT_F32 ? RAPT_KIND_FLOAT : RAPT_KIND_INT;
        return rapt_emit_input(p->f, RAPT_OP_NUMBER, kind, (uint32_t)i);
    }
    if (rapt_token_is(name, "score")) return FAIL(name, "a mask is not given the score");
    return FAIL(name, "\"%.*s\" is neither declared nor captured", SPELT(name));
}

static rapt_value operand(parser *p) {
    rapt_token t = p->in.token;
    const rapt_builtin *sign = t.kind == RAPT_TOKEN_SIGN ? find_builtin(t, false) : NULL;
    rapt_value value = 0;
    if (!descend(p)) return 0;
    if (t.kind == RAPT_TOKEN_NAME) {
        value = named(p);
    } else if (t.kind == RAPT_TOKEN_INT) {
        value = rapt_emit_int(p->f, take(p).integer);
    } else if (t.kind == RAPT_TOKEN_FLOAT) {
        value = rapt_emit_float(p->f, take(p).real);
    } else if (sign) {
        take(p);
        value = apply(p, t, sign, operand(p), 0);
    } else if (accept(p, "(")) {
        int cast = place_in(type_names, p->in.token);
        if (cast >= 0) take(p);
        if (cast < 0) value = expression(p);
        expect(p, ')');
        if (cast >= 0) value = rapt_emit_as(p->f, (rapt_kind)cast, operand(p));
    } else {
        unexpected(p, "a value");
    }
    p->depth--;
    return value;
}

/* Operands joined by operators of at least this precedence. */
static rapt_value binary(parser *p, int least) {
    rapt_value left = operand(p);
    for (;;) {
        rapt_token t = p->in.token;
        const rapt_builtin *sign = find_builtin(t, true);
        bool both = rapt_token_is(t, "&&");
        int precedence = sign ? sign->precedence : both ? 2 : rapt_token_is(t, "||");
        if (precedence < least) return left;
        take(p);
        if (sign) {
            left = apply(p, t, sign, left, binary(p, precedence + 1));
            continue;
        }
        left = truth_of(p, left);
        path before = branch(p, both ? left : rapt_emit_not(p->f, left));
        rapt_value right = truth_of(p, binary(p, precedence + 1));
        p->path = before;
        left = both ? EMIT(AND, left, right) : EMIT(OR, left, right);
    }
}

static rapt_value expression(parser *p) {
    rapt_value condition = binary(p, 1);
    if (!accept(p, "?") || !descend(p)) return condition;
    condition = truth_of(p, condition);
    path before = branch(p, condition);
    rapt_value yes = expression(p);
    expect(p, ':');
    p->path = before;
    branch(p, rapt_emit_not(p->f, condition));
    rapt_value no = expression(p);
    p->path = before;
    p->depth--;
    rapt_kind kind = is_float(p, yes) || is_float(p, no) ? RAPT_KIND_FLOAT : RAPT_KIND_INT;
    yes = rapt_emit_as(p->f, kind, yes);
    return SELECT(condition, yes, rapt_emit_as(p->f, kind, no));
}

/* ---- Statements. Those that give a bool say whether they return on every path. ---- */

static bool statement(parser *p);

static int declare(parser *p, rapt_token name, rapt_kind kind, bool constant, rapt_value value) {
    const local *namesake = find_local(p, name);
    if (namesake && namesake >= p->locals + p->scope)
        return FAIL(name, "\"%.*s\" is declared twice", SPELT(name));
    if (p->local_count == MOST_LOCALS) return FAIL(name, "there are over %d locals", MOST_LOCALS);
    p->locals[p->local_count++] =
        (local){name, kind, constant, rapt_emit_as(p->f, kind, value), p->path.all};
    return 0;
}

static int declaration(parser *p) {
    bool constant = accept(p, "const");
    int kind = place_in(type_names, p->in.token);
    if (kind < 0) return unexpected(p, "float, int or bool");
    take(p);
    do {
        if (p->in.token.kind != RAPT_TOKEN_NAME || is_reserved(p->in.token))
            return unexpected(p, "a name");
        rapt_token name = take(p);
        if (!accept(p, "=")) return FAIL(name, "a local needs a first value, and is no array");
        declare(p, name, (rapt_kind)kind, constant, expression(p));
    } while (accept(p, ","));
    return 0;
}

static bool is_step(rapt_token t) {
    return rapt_token_is(t, "++") || rapt_token_is(t, "--");
}

static int assignment(parser *p) {
    rapt_token sign = is_step(p->in.token) ? take(p) : (rapt_token){0};
    if (p->in.token.kind != RAPT_TOKEN_NAME) return unexpected(p, "a statement");
    rapt_token name = take(p);
    if (place_in(missing, name) >= 0)
        return FAIL(name, "the language has no \"%.*s\"", SPELT(name));
    local *variable = find_local(p, name);
    if (!variable || variable->constant)
        return FAIL(name, "\"%.*s\" cannot be assigned: it is no local, or is const", SPELT(name));
    if (!sign.length) sign = p->in.token;
    rapt_token plain = sign;
    plain.length--;
    const rapt_builtin *compound = find_builtin(plain, true);
    bool compares = compound && (compound->precedence == 6 || compound->precedence == 7);
    bool assigns = sign.length && sign.start[plain.length] == '=' && (compound || !plain.length);
    if (!is_step(sign) && (!assigns || compares)) return unexpected(p, "an assignment");
    if (sign.start == p->in.token.start) take(p);
    rapt_value value = is_step(sign) ? rapt_emit_int(p->f, 1) : expression(p);
    if (compound) value = apply(p, sign, compound, variable->value, value);
    value = rapt_emit_as(p->f, variable->kind, value);
    bool always = variable->declared_under == p->path.all;
    variable->value = always ? value : SELECT(p->path.all, value, variable->value);
    return 0;
}

static void give_result(parser *p, rapt_value value) {
    value = rapt_emit_as(p->f, p->is_mask ? RAPT_KIND_TRUTH : RAPT_KIND_FLOAT, value);
    p->result =
        p->has_result ? SELECT(EMIT(AND, p->path.all, p->running), value, p->result) : value;
    p->running = EMIT(AND, p->running, rapt_emit_not(p->f, p->path.all));
    p->has_result = true;
}

static int open_scope(parser *p) {
    int outer = p->scope;
    p->scope = p->local_count;
    return outer;
}

static void close_scope(parser *p, int outer) {
    p->local_count = p->scope;
    p->scope = outer;
}

static bool statement_under(parser *p, rapt_value condition) {
    path before = branch(p, condition);
    int outer = open_scope(p);
    bool returns = statement(p);
    close_scope(p, outer);
    p->path = before;
    return returns;
}

static bool choice(parser *p) {
    expect(p, '(');
    rapt_value condition = truth_of(p, expression(p));
    expect(p, ')');
    bool returns = statement_under(p, condition);
    if (!accept(p, "else")) return false;
    return statement_under(p, rapt_emit_not(p->f, condition)) && returns;
}

static void go_to(parser *p, rapt_token t) {
    if (!p->in.failed) p->in.token = t;
}

static void loop(parser *p) {
    int outer = open_scope(p);
    expect(p, '(');
    declaration(p);
    expect(p, ';');
    const rapt_token test = p->in.token;
    rapt_token end = test;
    for (int pass = 0; !p->in.failed; pass++) {
        go_to(p, test);
        rapt_value condition = truth_of(p, expression(p));
        if (operation(p, condition)->code != RAPT_OP_CONSTANT)
            (void)FAIL(test, "a loop's count must follow from the text alone");
        if (condition && pass == MOST_PASSES)
            (void)FAIL(test, "a loop may make at most %d passes", MOST_PASSES);
        if (!condition && pass) break;
        expect(p, ';');
        const rapt_token step = p->in.token;
        for (int open = 1; open && p->in.token.kind != RAPT_TOKEN_END; take(p))
            open += rapt_token_is(p->in.token, "(") - rapt_token_is(p->in.token, ")");
        /* A loop that makes no pass is still read once, under a false condition. */
        statement_under(p, condition);
        end = p->in.token;
        go_to(p, step);
        path before = branch(p, condition);
        assignment(p);
        p->path = before;
        expect(p, ')');
        if (!condition) break;
    }
    go_to(p, end);
    close_scope(p, outer);
}

static bool statements(parser *p) {
    bool returns = false;
    int outer = open_scope(p);
    while (p->in.token.kind != RAPT_TOKEN_END && !rapt_token_is(p->in.token, "}"))
        returns |= statement(p);
    close_scope(p, outer);
    return returns;
}

static bool statement(parser *p) {
    bool returns = false;
    if (!descend(p)) return false;
    if (accept(p, "{")) {
        returns = statements(p);
        expect(p, '}');
    } else if (accept(p, "if")) {
        returns = choice(p);
    } else if (accept(p, "for")) {
        loop(p);
    } else if (!accept(p, ";")) {
        if ((returns = accept(p, "return"))) {
            give_result(p, expression(p));
        } else if (rapt_token_is(p->in.token, "const") || place_in(type_names, p->in.token) >= 0) {
            declaration(p);
        } else {
            assignment(p);
        }
        expect(p, ';');
    }
    p->depth--;
    return returns;
}

static bool has_statements(rapt_reader in) {
    for (; in.token.kind != RAPT_TOKEN_END; rapt_reader_advance(&in)) {
        if (rapt_token_is(in.token, ";")) return true;
    }
    return false;
}

rapt_status rapt_parse(rapt_program *f, const rapt_problem *problem, bool is_mask,
                       rapt_value *result, rapt_value *faults, uint64_t *used) {
    const char *field = is_mask ? "mask_mod" : "score_mod";
    const char *text = is_mask ? problem->mask_mod : problem->score_mod;
    RAPT_REQUIRE(strnlen(text, RAPT_MAX_TEXT_BYTES + 1) <= RAPT_MAX_TEXT_BYTES,
                 "%s is longer than %d bytes", field, RAPT_MAX_TEXT_BYTES);
    const rapt_value always = rapt_emit_int(f, 1);
    parser state = {rapt_reader_of(field, text),
                    f,
                    problem,
                    is_mask,
                    .path = {always, always},
                    .running = always};
    parser *p = &state;
    for (int i = is_mask; input_names[i]; i++) {
        rapt_kind kind = i ? RAPT_KIND_INT : RAPT_KIND_FLOAT;
        rapt_token name = {.start = input_names[i], .length = (int)strlen(input_names[i])};
        declare(p, name, kind, false,
                rapt_emit_input(f, (rapt_opcode)(RAPT_OP_SCORE + i), kind, 0));
    }
    bool returns = true;
    if (has_statements(p->in)) {
        returns = statements(p);
    } else {
        give_result(p, expression(p));
    }
    if (p->in.token.kind != RAPT_TOKEN_END) unexpected(p, "the end of the text");
    if (!returns) (void)FAIL(p->in.token, "the function can end without a return");
    *result = p->result;
    *faults = p->faults;
    *used |= p->used;
    return p->in.failed ? RAPT_INVALID_ARGUMENT : RAPT_OK;
}
