// A small window down the middle axis of [outer, width, inner], where inner = pitch · LANES + SKEW.
//
// Each [width, inner] block is seen as a matrix of aligned vectors, `pitch` to a line. An element's neighbour k
// positions on is then k lines down and k · SKEW lanes along, so even an odd `inner` is read and written in whole
// vectors. A work-item takes one vector from each of DEPTH consecutive lines.
//
// If ACROSS is defined, the window also extends along `inner`. That lets a 2-D window on a plane of odd width read and
// write whole vectors.

#define LINES (BEFORE + DEPTH + AFTER)
#ifdef ACROSS
#define LEFT BEFORE
#define RIGHT AFTER
#else
#define LEFT 0
#define RIGHT 0
#endif
#define SIDE HALO(REACH * ((SKEW < 0 ? -SKEW : SKEW) + (LEFT || RIGHT)))
#define PLACE(r, v) (first + ((r) - BEFORE) * pitch.x + (v) - SIDE)

// A mask that covers the bits of a vector's first `count` elements.
INLINE uint4 leading(uint count) {
    uint4 low = (uint4)(0, 4, 8, 12), bytes = count * (uint)sizeof(element);
    return (as_uint4(low < bytes) & 0xffffu) | (as_uint4(low + 2 < bytes) & 0xffff0000u);
}

KERNEL window_strips(global const input_vector *restrict source, global input_vector *restrict target,
                     uint outer, uint block, divisor strips, divisor pitch, divisor inner, power_numbers power) {
    uint id = get_global_id(0), strip = quotient(id, pitch);
    // The block is elements `begin` to `end`, which lie in `vectors` vectors from `origin` on.
    uint begin = quotient(strip, strips) * block, end = begin + block;
    uint origin = begin / LANES, vectors = (end + LANES - 1) / LANES - origin;
    uint first = modulo(strip, strips) * DEPTH * pitch.x + modulo(id, pitch);
    if (quotient(strip, strips) >= outer || first >= vectors) return;

    union { packed all; uint4 bits; } x[LINES][2 * SIDE + 1];
    EACH(r, LINES) {
        global const input_vector *line = source + (int)(origin + PLACE(r, SIDE));
        EACH(v, 2 * SIDE + 1) {
            if (PLACE(r, v) >= vectors) x[r][v].all = 0;
            else x[r][v].all = BORROWS && SKEW ? load_within(source, origin + PLACE(r, v), end) : line[v - SIDE].all;
        }
    }
    // With a SKEW, the block shares its first and last vectors with its neighbours.
    uint4 head = ~leading(begin % LANES), tail = leading((end - 1) % LANES + 1);
    float squares[LINES][(2 * SIDE + 1) * LANES];
    EACH(r, LINES) {
        // Few lines contain one of those two vectors, so one test per line lets most work-items skip the masks.
        if (SKEW && r <= BEFORE + SIDE && -PLACE(r, 0) <= 2 * SIDE) {
            EACH(v, 2 * SIDE + 1) if (PLACE(r, v) == 0) x[r][v].bits &= head;
        }
        if (SKEW && vectors - 1 - PLACE(r, 0) <= 2 * SIDE) {
            EACH(v, 2 * SIDE + 1) if (PLACE(r, v) == vectors - 1) x[r][v].bits &= tail;
        }
        EACH(v, 2 * SIDE + 1) {
            lanes s = {squared(x[r][v].all)};
            EACH(l, LANES) squares[r][v * LANES + l] = s.lane[l];
        }
        int line = r - AFTER;
        if (line < BEFORE) continue;
        float down[LEFT + LANES + RIGHT];
#define SQUARE(n) squares[n][SIDE * LANES + l - LEFT + ((n) - line) * SKEW]
        EACH(l, LEFT + LANES + RIGHT) {
#ifdef ACROSS
            WINDOW_SUM(down[l], line - BEFORE, SQUARE);
#else  // This case is limited by memory, so saving registers gains more than sharing terms between windows.
            down[l] = SQUARE(r);
            EACH(w, BEFORE + AFTER) down[l] += SQUARE(r - w - 1);
#endif
        }

        // A row of the plane begins at down[edge]. With ACROSS, rows are longer than 8 elements, so at most one more
        // row begins within `down`.
        uint edge = inner.x - 1 - modulo((origin + PLACE(line, SIDE)) * LANES - begin + 2 * inner.x - LEFT - 1, inner);
#define BEGINS(l) ((l) == edge || ((l) > 8 && (l) == edge + inner.x))
        lanes sum;
        EACH(l, LANES) {
            // The left and right sums each run from the window's end towards its centre, and restart at a row boundary.
            int far = l + LEFT + RIGHT;
            float left = down[l], right = down[far];
            EACH(w, LEFT) left = BEGINS(l + w + 1) ? down[l + w + 1] : left + down[l + w + 1];
            EACH(w, RIGHT - 1) right = BEGINS(far - w) ? down[far - w - 1] : right + down[far - w - 1];
            sum.lane[l] = !RIGHT || BEGINS(l + LEFT + 1) ? left : left + right;
        }
        floatn y = divide_by_power(unpack(x[line][SIDE].all), sum.all, power);
        if (PLACE(line, SIDE) >= vectors) return;
        if (SKEW) store_within(target, origin + PLACE(line, SIDE), begin, end, pack(y));
        else target[origin + PLACE(line, SIDE)].all = pack(y);
    }
}
