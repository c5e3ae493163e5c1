// Computes epilogue((x − centre) · scale + shift). Whatever its shape, the tensor is cut into aligned vectors, and a
// work-item processes DEPTH of them, `stride` apart. One of three macros says how a vector finds its coefficients:
//   PLANES    A channel has at least a vector of consecutive elements, so a vector spans at most two channels.
//   CHANNELS  The lanes are consecutive channels, whose coefficients are an aligned vector in the table.
//   GATHER    Each lane looks up its own coefficients.
// With CHANNELS and GATHER, the channels repeat after `stride` vectors, so one look-up serves all DEPTH vectors.

#ifdef CHANNELS
typedef table_vector table_item;
#else
typedef float table_item;
#endif
typedef struct { lanes centre, scale, shift; } coefficients;

INLINE uint entry(uint i, divisor inner, divisor channels, divisor group) {
    return quotient(i, group) * channels.x + modulo(quotient(i, inner), channels);
}

INLINE coefficients look_up(global const table_item *restrict table, uint entries, uint i, uint size,
                            divisor inner, divisor channels, divisor group) {
    coefficients c;
#if defined(PLANES)
    uint k = entry(i, inner, channels, group), left = inner.x - modulo(i, inner);
    c.centre.all = table[k];
    c.scale.all = table[entries + k];
    c.shift.all = table[2 * entries + k];
    if (left < LANES && i + left < size) {
        k = entry(i + left, inner, channels, group);
        float centre = table[k], scale = table[entries + k], shift = table[2 * entries + k];
        EACH(l, LANES) if (l >= left) {
            c.centre.lane[l] = centre;
            c.scale.lane[l] = scale;
            c.shift.lane[l] = shift;
        }
    }
#elif defined(CHANNELS)
    table += entry(i, inner, channels, group) / LANES;
    c.centre.all = FROM_TABLE(table[0]);
    c.scale.all = FROM_TABLE(table[entries / LANES]);
    c.shift.all = FROM_TABLE(table[entries / LANES * 2]);
#elif defined(GATHER)
    EACH(l, LANES) {
        uint k = entry(min(i + l, size - 1), inner, channels, group);
        c.centre.lane[l] = table[k];
        c.scale.lane[l] = table[entries + k];
        c.shift.lane[l] = table[2 * entries + k];
    }
#endif
    return c;
}

KERNEL affine(global const input_vector *source, global const input_vector *residual, global output_vector *target,
              global input_vector *sums, global const table_item *restrict table, uint size, uint entries,
              divisor inner, divisor channels, divisor group, divisor stride, float a, float b, quantization q) {
    uint id = get_global_id(0), vectors = (size + LANES - 1) / LANES;
    uint first = id + quotient(id, stride) * stride.x * (DEPTH - 1);
    if (first >= vectors) return;

    packed x[DEPTH];
    EACH(d, DEPTH) if (first + d * stride.x < vectors) x[d] = load_within(source, first + d * stride.x, size);
#ifdef RESIDUAL
    packed addend[DEPTH];
    EACH(d, DEPTH) if (first + d * stride.x < vectors) addend[d] = load_within(residual, first + d * stride.x, size);
#endif
    coefficients c = look_up(table, entries, first * LANES, size, inner, channels, group);
    EACH(d, DEPTH) {
        uint at = first + d * stride.x;
        if (at >= vectors) return;
#ifdef PLANES
        if (d) c = look_up(table, entries, at * LANES, size, inner, channels, group);
#endif
#ifdef RESIDUAL
        x[d] = pack(unpack(x[d]) + unpack(addend[d]));
        store_within(sums, at, 0, size, x[d]);
#endif
        floatn y = (unpack(x[d]) - c.centre.all) * c.scale.all + c.shift.all;
        store_output_within(target, at, size, pack_output(epilogue(y, a, b), q));
    }
}
