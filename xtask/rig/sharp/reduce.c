/* The stand-in's arithmetic. It is plain C, without Ringspan's rules for NaN and signed zero, and
 * rounds 16-bit floats after every step, since a switch promises no better. */

#include <math.h>
#include <string.h>

#include "standin.h"

size_t dtype_bytes(enum sharp_datatype dtype)
{
    switch (dtype) {
    case SHARP_DTYPE_INT8:
    case SHARP_DTYPE_UINT8:
        return 1;
    case SHARP_DTYPE_SHORT:
    case SHARP_DTYPE_UNSIGNED_SHORT:
    case SHARP_DTYPE_FLOAT_SHORT:
    case SHARP_DTYPE_BFLOAT16:
        return 2;
    case SHARP_DTYPE_INT:
    case SHARP_DTYPE_UNSIGNED:
    case SHARP_DTYPE_FLOAT:
        return 4;
    case SHARP_DTYPE_LONG:
    case SHARP_DTYPE_UNSIGNED_LONG:
    case SHARP_DTYPE_DOUBLE:
        return 8;
    }
    return 0;
}

static bool is_bitwise(enum sharp_reduce_op op)
{
    return op == SHARP_OP_BAND || op == SHARP_OP_BOR || op == SHARP_OP_BXOR;
}

bool can_reduce(enum sharp_datatype dtype, enum sharp_reduce_op op)
{
    bool is_float = dtype == SHARP_DTYPE_FLOAT_SHORT || dtype == SHARP_DTYPE_BFLOAT16 ||
                    dtype == SHARP_DTYPE_FLOAT || dtype == SHARP_DTYPE_DOUBLE;
    bool is_arithmetic = op == SHARP_OP_SUM || op == SHARP_OP_MIN || op == SHARP_OP_MAX;
    return dtype_bytes(dtype) && (is_arithmetic || (is_bitwise(op) && !is_float));
}

static float from_bf16(uint16_t half)
{
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint16_t to_bf16(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static float from_f16(uint16_t half)
{
    int exponent = half >> 10 & 31, fraction = half & 1023;
    float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                 : exponent == 0 ? ldexpf(fraction, -24)
                                 : ldexpf(fraction + 1024, exponent - 25);
    return half >> 15 ? -size : size;
}

static uint16_t to_f16(float value)
{
    int sign = signbit(value) ? 0x8000 : 0;
    float size = fabsf(value);
    if (!(size < 65520))
        return sign | (isnan(size) ? 0x7fff : 0x7c00);
    int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
    /* The leading bit, and any carry from rounding, add to the exponent field. */
    return sign | (((exponent + 14) << 10) + lrintf(ldexpf(size, 10 - exponent)));
}

#define COMBINE(type, load, store)                                                                 \
    for (size_t i = 0; i < elems; i++) {                                                           \
        type *a = (type *)into + i, b = ((const type *)from)[i];                                   \
        if (op == SHARP_OP_SUM)                                                                    \
            *a = store(load(*a) + load(b));                                                        \
        else if (op == SHARP_OP_MIN ? load(b) < load(*a) : load(b) > load(*a))                     \
            *a = b;                                                                                \
    }                                                                                              \
    break

void reduce(enum sharp_datatype dtype, enum sharp_reduce_op op, void *into, const void *from,
            size_t elems)
{
    if (is_bitwise(op)) {
        for (size_t i = 0, bytes = elems * dtype_bytes(dtype); i < bytes; i++) {
            uint8_t *a = (uint8_t *)into + i, b = ((const uint8_t *)from)[i];
            *a = op == SHARP_OP_BAND ? *a & b : op == SHARP_OP_BOR ? *a | b : *a ^ b;
        }
        return;
    }
    switch (dtype) {
    case SHARP_DTYPE_INT8: COMBINE(int8_t, , );
    case SHARP_DTYPE_UINT8: COMBINE(uint8_t, , );
    case SHARP_DTYPE_SHORT: COMBINE(int16_t, , );
    case SHARP_DTYPE_UNSIGNED_SHORT: COMBINE(uint16_t, , );
    case SHARP_DTYPE_INT: COMBINE(int32_t, , );
    case SHARP_DTYPE_UNSIGNED: COMBINE(uint32_t, , );
    case SHARP_DTYPE_LONG: COMBINE(int64_t, , );
    case SHARP_DTYPE_UNSIGNED_LONG: COMBINE(uint64_t, , );
    case SHARP_DTYPE_FLOAT_SHORT: COMBINE(uint16_t, from_f16, to_f16);
    case SHARP_DTYPE_BFLOAT16: COMBINE(uint16_t, from_bf16, to_bf16);
    case SHARP_DTYPE_FLOAT: COMBINE(float, , );
    case SHARP_DTYPE_DOUBLE: COMBINE(double, , );
    }
}
