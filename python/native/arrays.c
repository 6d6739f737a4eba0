/* Reads PyTorch tensors and NumPy arrays, with neither library's headers, and checks shapes. */
#include "native.h"
#include "rules/fp8_rows.h"

#include <inttypes.h>

rapt_device host_arrays_device = RAPT_CPU;
int32_t host_arrays_index;

/* NumPy's array interface, behind `__array_struct__`. Unlike DLPack, it carries ml_dtypes' types.
 */
typedef struct numpy_interface {
    int two, axes;
    char kind;
    int element_size, flags;
    Py_ssize_t *shape, *strides;
    void *data;
} numpy_interface;

enum { NUMPY_ALIGNED = 0x100, NUMPY_NATIVE_ORDER = 0x200, NUMPY_WRITABLE = 0x400 };

static const struct {
    int element;
    uint8_t code, bits;
    char numpy_kind;
    const char *numpy_name; /* for the types that NumPy has no kind for */
} elements[] = {
    {RAPT_BF16, DL_BFLOAT, 16, 0, "bfloat16"},
    {RAPT_F16, DL_FLOAT, 16, 'f', NULL},
    {RAPT_F32, DL_FLOAT, 32, 'f', NULL},
    {ELEMENT_I32, DL_INT, 32, 'i', NULL},
    {RAPT_BOOL, DL_BOOL, 8, 'b', NULL},
    {ELEMENT_I64, DL_INT, 64, 'i', NULL},
    {ELEMENT_I64, DL_UINT, 64, 'u', NULL},
    {ELEMENT_BYTE, DL_UINT, 8, 'u', NULL},
    {RAPT_E4M3, DL_E4M3, 8, 0, "float8_e4m3fn"},
    {RAPT_E4M3_FNUZ, DL_E4M3_FNUZ, 8, 0, "float8_e4m3fnuz"},
};

static bool check_axes(const array *a) {
    return a->axes <= MAX_AXES ||
           fail(PyExc_ValueError, "%s has too many axes: %d", a->name, a->axes);
}

static bool read_torch(array *a, place *where) {
    dl_tensor view;
    if (!torch_view(a->object, &view) ||
        (view.device_type != DL_CPU && view.device_type != DL_CUDA &&
         view.device_type != DL_ROCM)) {
        PyErr_Clear();
        return fail(PyExc_TypeError,
                    "%s must be a dense tensor with its data on a CPU, CUDA or ROCm device",
                    a->name);
    }
    where->device = view.device_type == DL_CPU    ? RAPT_CPU
                    : view.device_type == DL_CUDA ? RAPT_CUDA
                                                  : RAPT_HIP;
    where->index = view.device_type == DL_CPU ? 0 : view.device_id;
    a->data = view.data ? (char *)view.data + view.byte_offset : NULL;
    a->element_size = view.bits / 8;
    a->axes = view.ndim;
    if (!check_axes(a)) return false;
    for (int n = 0; n < a->axes; n++) {
        a->shape[n] = view.shape[n];
        a->stride[n] = view.strides[n];
    }
    for (size_t e = 0; e < COUNT(elements) && a->element == ELEMENT_OTHER; e++) {
        if (elements[e].code == view.code && elements[e].bits == view.bits) {
            a->element = elements[e].element;
        }
    }
    return true;
}

static PyObject *dtype_text(PyObject *object) {
    PyObject *dtype = PyObject_GetAttrString(object, "dtype");
    PyObject *text = dtype ? PyObject_Str(dtype) : NULL;
    Py_XDECREF(dtype);
    return text;
}

static bool read_numpy_element(array *a, const numpy_interface *view) {
    if (!(view->flags & NUMPY_NATIVE_ORDER)) return true;
    for (size_t e = 0; e < COUNT(elements); e++) {
        if (elements[e].numpy_kind == view->kind && elements[e].bits == 8 * view->element_size) {
            a->element = elements[e].element;
            return true;
        }
    }
    PyObject *text = dtype_text(a->object);
    if (!text) return false;
    for (size_t e = 0; e < COUNT(elements); e++) {
        const char *name = elements[e].numpy_name;
        if (name && PyUnicode_CompareWithASCIIString(text, name) == 0) {
            a->element = elements[e].element;
        }
    }
    Py_DECREF(text);
    return true;
}

static bool read_numpy_view(array *a, const numpy_interface *view, bool written) {
    a->data = view->data;
    a->element_size = view->element_size;
    a->axes = view->axes;
    if (!check_axes(a) || !read_numpy_element(a, view)) return false;
    if (written && !(view->flags & NUMPY_WRITABLE)) {
        return fail(PyExc_ValueError, "%s is read-only, but this call writes it", a->name);
    }
    if (!(view->flags & NUMPY_ALIGNED)) {
        return fail(PyExc_ValueError, "%s's elements are not aligned to their size", a->name);
    }
    for (int n = 0; n < a->axes; n++) {
        a->shape[n] = view->shape[n];
        a->stride[n] = a->element_size ? view->strides[n] / a->element_size : 0;
    }
    return true;
}

static bool read_numpy(array *a, bool written) {
    /* A NumPy scalar would lend a temporary array; it has no `ctypes`. */
    PyObject *capsule = PyObject_HasAttrString(a->object, "ctypes")
                            ? PyObject_GetAttrString(a->object, "__array_struct__")
                            : NULL;
    const numpy_interface *view = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    bool read = view ? read_numpy_view(a, view, written)
                     : fail_type(a->name, "a PyTorch tensor or a NumPy array", a->object);
    Py_XDECREF(capsule);
    return read;
}

static const char *place_text(const place *where, char text[32]) {
    if (!where->torch) return "a NumPy array";
    if (where->device == RAPT_CPU) return "a tensor on cpu";
    (void)snprintf(text, 32, "a tensor on cuda:%d", where->index);
    return text;
}

bool array_read(PyObject *object, const char *name, bool written, place *where, array *a) {
    place own = {.first = name, .torch = torch_is_tensor(object)};
    *a = (array){.name = name, .object = object, .element = ELEMENT_OTHER};
    if (!(own.torch ? read_torch(a, &own) : read_numpy(a, written))) return false;

    if (!where->first) *where = own;
    if (own.torch != where->torch || own.device != where->device || own.index != where->index) {
        char texts[2][32];
        return fail(own.torch == where->torch ? PyExc_ValueError : PyExc_TypeError,
                    "%s is %s, but %s is %s", name, place_text(&own, texts[0]), where->first,
                    place_text(where, texts[1]));
    }
    if (array_count(a) == 0) {
        /* PyTorch gives an empty tensor a null pointer, which Rapt would read as "not given". */
        static _Alignas(256) char nothing;
        a->data = &nothing;
    }
    return a->data || fail(PyExc_TypeError, "%s has no data: it is a fake or wrapper tensor", name);
}

int64_t array_count(const array *a) {
    uint64_t count = 1;
    for (int n = 0; n < a->axes; n++) count *= (uint64_t)a->shape[n];
    return (int64_t)count;
}

bool array_as_rows(array *a, bool values) {
    if (a->element != ELEMENT_BYTE || !a->axes) return true;
    int64_t *last = &a->shape[a->axes - 1];
    a->element = *last == RAPT_ROW_BYTES(RAPT_ROWS_656) ? RAPT_ROWS_656 : RAPT_ROWS_584;
    if (*last != RAPT_ROW_BYTES(a->element)) {
        return fail(PyExc_TypeError,
                    "%s has type uint8, which is only for rows of 656 or 584 bytes, "
                    "but its rows have %lld",
                    a->name, (long long)*last);
    }
    *last = values ? RAPT_ROW_VALUE_DIM : RAPT_ROW_DIM(a->element);
    return true;
}

bool array_is_contiguous(const array *a) {
    int64_t step = 1;
    if (array_count(a) == 0) return true;
    for (int n = a->axes - 1; n >= 0; n--) {
        if (a->shape[n] != 1 && a->stride[n] != step) return false;
        step *= a->shape[n];
    }
    return true;
}

bool array_fail_element(const array *a, const char *wanted) {
    PyObject *text = dtype_text(a->object);
    if (text) PyErr_Format(PyExc_TypeError, "%s has type %U; it must be %s", a->name, text, wanted);
    Py_XDECREF(text);
    return false;
}

enum { SHAPE_TEXT = 24 * MAX_AXES };

static const char *shape_text(int axes, const int64_t *shape, char text[SHAPE_TEXT]) {
    int used = 0;
    text[0] = 0;
    for (int n = 0; n < axes; n++) {
        used += snprintf(text + used, (size_t)(SHAPE_TEXT - used), "%s%" PRId64, n ? ", " : "",
                         shape[n]);
    }
    return text;
}

bool array_fail_shape(const array *a, const char *rule, int axes, const int64_t *shape) {
    char own[SHAPE_TEXT];
    char wanted[SHAPE_TEXT];
    shape_text(a->axes, a->shape, own);
    if (!shape) return fail(PyExc_ValueError, "%s has shape (%s); it must %s", a->name, own, rule);
    return fail(PyExc_ValueError, "%s has shape (%s); it must %s (%s)", a->name, own, rule,
                shape_text(axes, shape, wanted));
}

bool array_check_words(const array *a, int element, int64_t count) {
    if (a->element != element) {
        return array_fail_element(a, element == ELEMENT_I32 ? "int32" : "int64");
    }
    if (a->axes > 1 || array_count(a) != count) return array_fail_shape(a, "be", 1, &count);
    return array_is_contiguous(a) || fail(PyExc_ValueError, "%s must be contiguous", a->name);
}

static bool fits(const array *a, const layout *l) {
    int missing = l->axes - a->axes;
    if (l->broadcast ? missing < 0 : missing != 0) return false;
    for (int n = 0; n < a->axes; n++) {
        if (a->shape[n] != l->size[missing + n] && !(l->broadcast && a->shape[n] == 1)) {
            return false;
        }
    }
    return true;
}

bool array_bind(const array *a, const layout *l, rapt_tensor *tensor, int64_t *strides) {
    if (a->element >= ELEMENT_I32) {
        return array_fail_element(a,
                                  "float32, float16, bfloat16, e4m3 float8 or, for a mask, bool");
    }
    if (!fits(a, l)) {
        return array_fail_shape(a, l->broadcast ? "broadcast to" : "be", l->axes, l->size);
    }
    tensor->data = a->data;
    tensor->type = (rapt_type)a->element;
    /* An axis of one element has an arbitrary stride, as has every axis of an empty array. They get
     * a dense one, so that they neither cost a fast kernel nor look like broadcasting. */
    bool empty = array_count(a) == 0;
    int missing = l->axes - a->axes;
    int64_t dense = 1;
    bool rows = rapt_is_fp8_rows(a->element);
    for (int n = a->axes - 1; n >= 0; n--) {
        int64_t stride = a->stride[n];
        if (a->shape[n] == 1 || empty) stride = l->broadcast && a->shape[n] == 1 ? 0 : dense;
        strides[l->axis[missing + n]] = stride;
        int64_t extent = rows && n == a->axes - 1 ? RAPT_ROW_BYTES(a->element) : a->shape[n];
        if (stride && extent) dense = (int64_t)((uint64_t)stride * (uint64_t)extent);
    }
    return true;
}
