/* Interval arithmetic over rules/operations.h. It bounds a function over a whole tile, so that a
 * tile which a mask hides or keeps is found without asking about each of its scores. A bound may be
 * loose, which costs time and changes no result. */
#ifndef RAPT_RULES_BOUNDS_H
#define RAPT_RULES_BOUNDS_H

#include "rules/captured.h"
#include "rules/operations.h"

/* Both ends are included. A float that may be infinite or NaN has no bounds. */
typedef struct rapt_bounds {
    double low, high;
} rapt_bounds;

/* The scores from `first` to `last`, both included, of one sequence. */
typedef struct rapt_box {
    rapt_point first, last;
} rapt_box;

RAPT_INLINE rapt_bounds rapt_between(double low, double high) {
    rapt_bounds made = {low, high};
    return made;
}

RAPT_INLINE double rapt_lower(double a, double b) {
    return a < b ? a : b;
}

RAPT_INLINE double rapt_higher(double a, double b) {
    return a > b ? a : b;
}

RAPT_INLINE rapt_bounds rapt_hull(rapt_bounds a, rapt_bounds b) {
    return rapt_between(rapt_lower(a.low, b.low), rapt_higher(a.high, b.high));
}

RAPT_INLINE rapt_bounds rapt_either(double a, double b) {
    return rapt_between(rapt_lower(a, b), rapt_higher(a, b));
}

RAPT_INLINE rapt_bounds rapt_any_int(void) {
    return rapt_between(-0x1p31, 0x1p31 - 1.0);
}

RAPT_INLINE rapt_bounds rapt_any_float(void) {
    return rapt_between(-RAPT_INFINITY, RAPT_INFINITY);
}

RAPT_INLINE bool rapt_is_bounded(rapt_bounds a) {
    return a.low > -0x1p127 && a.high < 0x1p127;
}

/* An int that overflows may wrap to anything. */
RAPT_INLINE rapt_bounds rapt_as_ints(rapt_bounds a) {
    return a.low >= -0x1p31 && a.high < 0x1p31 ? a : rapt_any_int();
}

/* Leaves room for any device's rounding, and for a subnormal that it flushes. */
RAPT_INLINE rapt_bounds rapt_as_floats(rapt_bounds a) {
    if (!rapt_is_bounded(a)) return rapt_any_float();
    return rapt_between(a.low - rapt_higher(a.low, -a.low) * 0x1p-20 - 0x1p-125,
                        a.high + rapt_higher(a.high, -a.high) * 0x1p-20 + 0x1p-125);
}

RAPT_INLINE rapt_bounds rapt_bounds_of_word(uint32_t word, bool is_float) {
    if (!is_float) return rapt_between((int)word, (int)word);
    rapt_bounds point = rapt_between(rapt_bits_float(word), rapt_bits_float(word));
    return rapt_is_bounded(point) ? point : rapt_any_float();
}

RAPT_INLINE rapt_bounds rapt_truth(bool certain, bool possible) {
    return rapt_between(certain, possible);
}

RAPT_INLINE bool rapt_may_be_true(rapt_bounds a) {
    return a.low != 0.0 || a.high != 0.0;
}

RAPT_INLINE bool rapt_may_be_false(rapt_bounds a) {
    return a.low <= 0.0 && a.high >= 0.0;
}

RAPT_INLINE rapt_bounds rapt_bound_product(rapt_bounds a, rapt_bounds b) {
    return rapt_hull(rapt_either(a.low * b.low, a.low * b.high),
                     rapt_either(a.high * b.low, a.high * b.high));
}

RAPT_INLINE double rapt_at_ints(int code, double a, double b) {
    return (int)rapt_operate(code, (uint32_t)(int)a, (uint32_t)(int)b, 0);
}

/* For an operation that is monotonic in each operand. */
RAPT_INLINE rapt_bounds rapt_bound_corners(int code, rapt_bounds a, rapt_bounds b) {
    return rapt_hull(
        rapt_either(rapt_at_ints(code, a.low, b.low), rapt_at_ints(code, a.low, b.high)),
        rapt_either(rapt_at_ints(code, a.high, b.low), rapt_at_ints(code, a.high, b.high)));
}

/* While the quotient stays the same, a remainder rises with its dividend. */
RAPT_INLINE rapt_bounds rapt_bound_remainder(int code, rapt_bounds a, rapt_bounds b) {
    if (b.low <= 0.0) return rapt_any_int();
    rapt_bounds quotient =
        rapt_bound_corners(code == RAPT_OP_FLOOR_MOD ? RAPT_OP_FLOOR_DIV : RAPT_OP_QUOTIENT, a, b);
    if (b.low == b.high && quotient.low == quotient.high) return rapt_bound_corners(code, a, b);
    return rapt_between(code == RAPT_OP_FLOOR_MOD || a.low >= 0.0 ? 0.0 : 1.0 - b.high,
                        b.high - 1.0);
}

RAPT_INLINE rapt_bounds rapt_bound_bits(int code, rapt_bounds a, rapt_bounds b) {
    bool truths = a.low >= 0.0 && b.low >= 0.0 && a.high <= 1.0 && b.high <= 1.0;
    if (truths || (a.low == a.high && b.low == b.high)) return rapt_bound_corners(code, a, b);
    if (code == RAPT_OP_AND && (a.low >= 0.0 || b.low >= 0.0)) {
        return rapt_between(
            0.0, rapt_lower(a.low >= 0.0 ? a.high : b.high, b.low >= 0.0 ? b.high : a.high));
    }
    if (a.low < 0.0 || b.low < 0.0) return rapt_any_int();
    return rapt_between(0.0, rapt_lower(a.high + b.high, 0x1p31 - 1.0));
}

RAPT_INLINE rapt_bounds rapt_bound_magnitude(rapt_bounds a) {
    return rapt_between(rapt_higher(0.0, rapt_higher(a.low, -a.high)), rapt_higher(a.high, -a.low));
}

RAPT_INLINE double rapt_at_float(int code, double a) {
    return rapt_bits_float(rapt_operate(code, rapt_float_bits((float)a), 0, 0));
}

/* For a function of one float that never falls. */
RAPT_INLINE rapt_bounds rapt_bound_rising(int code, rapt_bounds a) {
    a = rapt_as_floats(a);
    return rapt_between(rapt_at_float(code, a.low), rapt_at_float(code, a.high));
}

/* The operands are bounded. */
RAPT_INLINE rapt_bounds rapt_bound_floats(int code, rapt_bounds a, rapt_bounds b) {
    switch (code) {
    case RAPT_OP_F_NEGATE:
        return rapt_between(-a.high, -a.low);
    case RAPT_OP_F_ADD:
        return rapt_as_floats(rapt_between(a.low + b.low, a.high + b.high));
    case RAPT_OP_F_MULTIPLY:
        return rapt_as_floats(rapt_bound_product(a, b));
    case RAPT_OP_F_DIVIDE:
        if (b.low <= 0x1p-125 && b.high >= -0x1p-125) return rapt_any_float();
        return rapt_as_floats(rapt_bound_product(a, rapt_between(1.0 / b.high, 1.0 / b.low)));
    case RAPT_OP_F_MIN:
        return rapt_between(rapt_lower(a.low, b.low), rapt_lower(a.high, b.high));
    case RAPT_OP_F_MAX:
        return rapt_between(rapt_higher(a.low, b.low), rapt_higher(a.high, b.high));
    case RAPT_OP_F_ABS:
        return rapt_bound_magnitude(a);
    case RAPT_OP_FLOOR:
    case RAPT_OP_ROUND:
    case RAPT_OP_EXP2:
    case RAPT_OP_SQRT:
    case RAPT_OP_LOG:
    case RAPT_OP_LOG2:
        return rapt_as_floats(rapt_bound_rising(code, a));
    default:
        return rapt_any_float();
    }
}

/* The code must not be an input's. An operand that the operation lacks is 0. */
RAPT_INLINE rapt_bounds rapt_bound(int code, rapt_bounds a, rapt_bounds b, rapt_bounds c) {
    bool bounded = rapt_is_bounded(a) && rapt_is_bounded(b);
    switch (code) {
    case RAPT_OP_ADD:
        return rapt_as_ints(rapt_between(a.low + b.low, a.high + b.high));
    case RAPT_OP_SUBTRACT:
        return rapt_as_ints(rapt_between(a.low - b.high, a.high - b.low));
    case RAPT_OP_MULTIPLY:
        return rapt_as_ints(rapt_bound_product(a, b));
    case RAPT_OP_QUOTIENT:
    case RAPT_OP_FLOOR_DIV:
        return b.low > 0.0 || b.high < -1.0 ? rapt_bound_corners(code, a, b) : rapt_any_int();
    case RAPT_OP_REMAINDER:
    case RAPT_OP_FLOOR_MOD:
        return rapt_bound_remainder(code, a, b);
    case RAPT_OP_FROM_END:
        if (a.low >= 0.0) return a;
        c = rapt_as_ints(rapt_between(a.low + b.low, rapt_lower(a.high, -1.0) + b.high));
        return a.high < 0.0 ? c : rapt_hull(c, rapt_between(0.0, a.high));
    case RAPT_OP_AND:
    case RAPT_OP_OR:
    case RAPT_OP_XOR:
        return rapt_bound_bits(code, a, b);
    case RAPT_OP_SHIFT_LEFT:
        if (b.low < 0.0 || b.high > 30.0) return rapt_any_int();
        return rapt_as_ints(rapt_bound_product(a, rapt_between(1 << (int)b.low, 1 << (int)b.high)));
    case RAPT_OP_SHIFT_RIGHT:
        return b.low >= 0.0 ? rapt_bound_corners(code, a, b) : rapt_any_int();
    case RAPT_OP_MIN:
    case RAPT_OP_MAX:
        return rapt_bound_corners(code, a, b);
    case RAPT_OP_ABS:
        return rapt_as_ints(rapt_bound_magnitude(a));
    case RAPT_OP_LESS:
    case RAPT_OP_F_LESS:
        return rapt_truth(a.high < b.low, a.low < b.high);
    case RAPT_OP_AT_MOST:
    case RAPT_OP_F_AT_MOST:
        return rapt_truth(bounded && a.high <= b.low, a.low <= b.high);
    case RAPT_OP_EQUAL:
    case RAPT_OP_F_EQUAL:
        return rapt_truth(a.low == b.high && a.high == b.low, a.low <= b.high && b.low <= a.high);
    case RAPT_OP_SELECT:
        return !rapt_may_be_false(a) ? b : !rapt_may_be_true(a) ? c : rapt_hull(b, c);
    case RAPT_OP_TO_INT:
        a = rapt_as_floats(a);
        return rapt_between(rapt_int_of((float)a.low), rapt_int_of((float)a.high));
    case RAPT_OP_TO_FLOAT:
        return rapt_between((float)a.low, (float)a.high);
    default:
        return bounded ? rapt_bound_floats(code, a, b) : rapt_any_float();
    }
}

/* Of a load or, with `misfits`, of that test. Reading more elements than the box has scores would
 * not pay, so then it gives up. */
RAPT_INLINE rapt_bounds rapt_bound_load(const rapt_bound_tensor *t, int type, bool misfits,
                                        rapt_bounds i0, rapt_bounds i1, rapt_bounds i2,
                                        rapt_bounds i3, const rapt_box *box) {
    const rapt_bounds index[] = {i0, i1, i2, i3};
    bool is_float = !misfits && rapt_is_float(type);
    rapt_bounds found = is_float                       ? rapt_any_float()
                        : misfits || type == RAPT_BOOL ? rapt_truth(false, true)
                                                       : rapt_any_int();
    int first[4], last[4];
    double elements = 1.0;
    for (int axis = 0; axis < 4; axis++) {
        first[axis] = rapt_clamp((int)index[axis].low, 0, t->extent[axis] - 1);
        last[axis] = rapt_clamp((int)index[axis].high, 0, t->extent[axis] - 1);
        elements *= last[axis] - first[axis] + 1;
    }
    double scores = (box->last.query - box->first.query + 1.0) *
                    (box->last.key - box->first.key + 1.0) *
                    (box->last.head - box->first.head + 1.0);
    if (elements > scores) return found;
    found = rapt_between(found.high, found.low);
    for (int i = first[0]; i <= last[0]; i++) {
        for (int j = first[1]; j <= last[1]; j++) {
            for (int k = first[2]; k <= last[2]; k++) {
                for (int l = first[3]; l <= last[3]; l++) {
                    int at =
                        i * t->stride[0] + j * t->stride[1] + k * t->stride[2] + l * t->stride[3];
                    uint32_t word =
                        misfits ? rapt_misfits(t->data, at) : rapt_fetch(t->data, type, at);
                    found = rapt_hull(found, rapt_bounds_of_word(word, is_float));
                }
            }
        }
    }
    return found;
}

/* The scores of some rows and columns of a band, for the heads from `head` to `last_head`. */
RAPT_INLINE rapt_box rapt_box_of(const rapt_band *band, int batch, int head, int last_head,
                                 rapt_interval rows, rapt_interval columns) {
    rapt_box box = {rapt_point_of(band, batch, head, rows.begin, columns.begin),
                    rapt_point_of(band, batch, last_head, rows.end - 1, columns.end - 1)};
    return box;
}

#endif
