// A small window along rows whose positions are only INNER elements apart. Each work-item computes one vector. If
// ALIGNED is defined, a row is `width` whole vectors, and vectors outside the row are not loaded. Otherwise a row is
// `width` elements, and each lane skips its neighbours that are outside the row.

#define SIDE HALO(REACH * INNER)

KERNEL window_lines(global const input_vector *restrict source, global input_vector *restrict target,
                    uint size, divisor width, power_numbers power) {
    uint at = get_global_id(0), vectors = (size + LANES - 1) / LANES;
    if (at >= vectors) return;
#ifdef ALIGNED
    uint place = modulo(at, width), places = width.x;
#else
    uint place = at, places = vectors, position = modulo(at * LANES, width);
#endif
    float squares[(2 * SIDE + 1) * LANES];
    EACH(v, 2 * SIDE + 1) {
        lanes s = {squared(place + v - SIDE < places ? load_within(source, at + v - SIDE, size) : (packed)0)};
        EACH(l, LANES) squares[v * LANES + l] = s.lane[l];
    }
    lanes sum;
    EACH(l, LANES) {
        int own = SIDE * LANES + l;
        sum.lane[l] = squares[own];
#ifdef ALIGNED
        EACH(w, BEFORE) sum.lane[l] += squares[own - (w + 1) * INNER];
        EACH(w, AFTER) sum.lane[l] += squares[own + (w + 1) * INNER];
#else
        EACH(w, BEFORE) if ((w + 1) * INNER <= position) sum.lane[l] += squares[own - (w + 1) * INNER];
        EACH(w, AFTER) if (position < sub_sat(width.x, (w + 1u) * INNER)) sum.lane[l] += squares[own + (w + 1) * INNER];
        position = position + 1 == width.x ? 0 : position + 1;
#endif
    }
    store_within(target, at, 0, size, pack(divide_by_power(unpack(load_within(source, at, size)), sum.all, power)));
}
