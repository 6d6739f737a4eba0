/* The table of arguments, and the copy of it that the package's Python reads. */
#include "fields.h"

#define AT(member) offsetof(call, problem.member)

const field fields[FIELDS] = {
#define OWN(keyword, kind, role, at) {#keyword, kind, RAPT_ROLES(role, role), .offset = (at)},
#define RAPT_TENSOR(id, member, batch, token, head, last, types, forward, backward, feature)       \
    {#member, TENSOR, RAPT_ROLES(forward, backward), AT(member), types, {batch, token, head, last}},
#define RAPT_ARRAY(member, keyword, words, forward, backward, ...)                                 \
    {#keyword, (words) == MEMO_BYTES ? MEMO : WORDS, RAPT_ROLES(forward, backward), AT(member),    \
     .detail = (words)},
#define RAPT_REAL(member, flag, ...)                                                               \
    {#member, REAL, RAPT_ROLES(READ, READ), AT(member), .detail = (flag)},
#define RAPT_INTEGER(member, keyword, ...)                                                         \
    {#keyword, INTEGER, RAPT_ROLES(READ, READ), .offset = AT(member)},
#define RAPT_FLAG(flag, keyword, ...) {#keyword, FLAG, RAPT_ROLES(READ, READ), .detail = (flag)},
#include "core/fields.def"
#define GRADIENT(keyword, kind, role, at)                                                          \
    {#keyword, kind, RAPT_ROLES(UNUSED, role), .offset = (at)},
    OWN_ARGUMENTS(OWN) EACH_CAPTURED(GRADIENT, d_captured_, WRITTEN)};

PyObject *option_names, *buffer_names;
PyObject *field_names[FIELDS];

static const char *kind_name(const field *f) {
    static const char *const names[] = {
        [TENSOR] = "tensor", [WORDS] = "tensor", [WORKSPACE] = "tensor", [FLAG] = "flag",
        [INTEGER] = "int",   [REAL] = "float",   [ALIGN] = "str",        [WINDOW] = "pair",
        [TEXT] = "str",      [NAMES] = "str",    [CAPTURED] = "tensor",  [BLOCK_SIZE] = "pair",
        [DTYPE] = "dtype",   [MEMO] = "memo"};
    return f->kind == WORDS && f->detail == SEED_WORD ? "seed" : names[f->kind];
}

static const char *role_name(unsigned role) {
    return role & WRITTEN ? "written" : role ? "read" : "";
}

/* Takes the reference to `value`. */
static bool put(PyObject *dict, PyObject *name, PyObject *value) {
    bool stored = value && PyDict_SetItem(dict, name, value) == 0;
    Py_XDECREF(value);
    return stored;
}

static bool name_field(int index, PyObject *described) {
    const field *f = &fields[index];
    PyObject *name = field_names[index] = PyUnicode_InternFromString(f->name);
    bool buffer = !(f->role[RAPT_FORWARD] & READ) && index != ARG_faults;
    return name &&
           put(described, name,
               Py_BuildValue("sss", kind_name(f), role_name(f->role[RAPT_FORWARD]),
                             role_name(f->role[RAPT_BACKWARD]))) &&
           (index <= ARG_v ||
            put(buffer ? buffer_names : option_names, name, PyLong_FromLong(index)));
}

bool fields_start(PyObject *module) {
    PyObject *described = PyDict_New();
    option_names = PyDict_New();
    buffer_names = PyDict_New();
    bool made = described && option_names && buffer_names;
    for (int f = 0; made && f < FIELDS; f++) made = name_field(f, described);
    PyObject *options = made ? PyFrozenSet_New(option_names) : NULL;
    made = options && PyModule_AddObjectRef(module, "fields", described) == 0 &&
           PyModule_AddObjectRef(module, "options", options) == 0;
    Py_XDECREF(described);
    Py_XDECREF(options);
    return made;
}
