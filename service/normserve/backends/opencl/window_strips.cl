// A small window down the middle axis of [outer, width, inner], where inner = pitch · LANES + SKEW.
//
// Each [width, inner] block is seen as a matrix of aligned vectors, `pitch` to a line. An element's neighbour k
// positions on is then k lines down and k · SKEW lanes along, so even an odd `inner` is read and written in whole
// vectors. A work-item takes one vector from each of DEPTH consecutive lines.

#define LINES (BEFORE + DEPTH + AFTER)
#define SIDE HALO(REACH * (SKEW < 0 ? -SKEW : SKEW))
#define PLACE(r, v) (first + ((r) - BEFORE) * pitch.x + (v) - SIDE)

// The bits of a vector's first `count` elements.
INLINE uint4 leading(uint count) {
    uint4 low = (uint4)(0, 4, 8, 12), bytes = count * (uint)sizeof(element);
    return (as_uint4(low < bytes) & 0xffffu) | (as_uint4(low + 2 < bytes) & 0xffff0000u);
}

KERNEL window_strips(global const packed *restrict source, global packed *restrict target,
                     uint outer, uint block, divisor strips, divisor pitch, float4 power) {
    uint id = get_global_id(0), strip = quotient(id, pitch);
    // The block is elements `begin` to `end`, which lie in `vectors` vectors from `origin` on.
    uint begin = quotient(strip, strips) * block, end = begin + block;
    uint origin = begin / LANES, vectors = (end + LANES - 1) / LANES - origin;
    uint first = modulo(strip, strips) * DEPTH * pitch.x + modulo(id, pitch);
    if (quotient(strip, strips) >= outer || first >= vectors) return;

    union { packed all; uint4 bits; } x[LINES][2 * SIDE + 1];
    EACH(r, LINES) {
        global const packed *line = source + (int)(origin + PLACE(r, SIDE));
        EACH(v, 2 * SIDE + 1) x[r][v].all = PLACE(r, v) < vectors ? line[v - SIDE] : (packed)0;
    }
    // With a SKEW, the block shares its first and last vectors with its neighbours.
    uint4 head = ~leading(begin % LANES), tail = leading((end - 1) % LANES + 1);
    float squares[LINES][(2 * SIDE + 1) * LANES];
    EACH(r, LINES) {
        EACH(v, 2 * SIDE + 1) {
            if (SKEW && r <= BEFORE + SIDE && PLACE(r, v) == 0) x[r][v].bits &= head;
            if (SKEW && PLACE(r, v) == vectors - 1) x[r][v].bits &= tail;
            lanes s = {squared(x[r][v].all)};
            EACH(l, LANES) squares[r][v * LANES + l] = s.lane[l];
        }
        int line = r - AFTER;
        if (line < BEFORE) continue;
        lanes sum;
        EACH(l, LANES) {
            sum.lane[l] = squares[r][SIDE * LANES + l + AFTER * SKEW];
            EACH(w, BEFORE + AFTER) sum.lane[l] += squares[r - w - 1][SIDE * LANES + l + (AFTER - w - 1) * SKEW];
        }
        floatn y = divide_by_power(unpack(x[line][SIDE].all), sum.all, power);
        if (PLACE(line, SIDE) >= vectors) return;
        if (SKEW) store_within(target, origin + PLACE(line, SIDE), begin, end, y);
        else target[origin + PLACE(line, SIDE)] = pack(y);
    }
}
