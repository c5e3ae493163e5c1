// A small window over both middle axes of [outer, height, width, inner]. A work-item takes SPAN neighbouring columns
// of DEPTH rows. It sums down each column, and gets the sums of the columns on either side through local memory.
// Work-groups overlap by that reach.
//
// If ADJACENT is defined, the columns are the lanes of one vector. Otherwise each column is a vector of channels, and
// `inner` counts vectors. `inner` is then cut into slabs, so that a work-group spans many columns, and neighbouring
// columns are `slab` work-items apart.

#ifdef ADJACENT
#define CHANNELS 1
#else
#define CHANNELS LANES
#endif
#define VECTORS (SPAN * CHANNELS / LANES)
#define SIDE ((REACH + SPAN - 1) / SPAN)
#define ROWS (BEFORE + DEPTH + AFTER)

// Only the first AFTER and the last BEFORE columns are within a neighbour's reach.
#define UNSHARED (SPAN > BEFORE + AFTER ? SPAN - BEFORE - AFTER : 0)
#define SHARED_INDEX(column) ((column) < AFTER ? (column) : (column) - UNSHARED)

// A column's sums are exchanged in chunks of four, because local memory is fastest at 16 bytes per work-item.
#define CHUNKS (DEPTH * CHANNELS / 4)

KERNEL window_planes(global const packed *restrict source, global packed *restrict target, uint items, uint height,
                     uint width, uint inner, divisor strips, divisor spans, divisor slabs, divisor slab,
                     power_numbers power) {
#ifdef ADJACENT
    inner = 1;
    slab = slabs = (divisor)(1, 0, 0, 0);
#endif
    uint id = get_local_id(0), overlap = SIDE * slab.x;
    uint item = get_group_id(0) * (GROUP - 2 * overlap) + id - overlap;
    uint span = modulo(quotient(item, slab), spans), rest = quotient(quotient(item, slab), spans);
    uint channel = modulo(rest, slabs) * slab.x + modulo(item, slab), strip = quotient(rest, slabs);
    uint start = modulo(strip, strips) * DEPTH, pitch = width * CHANNELS / LANES * inner;
    uint first = (quotient(strip, strips) * height + start) * pitch + span * VECTORS * inner + channel;
    source += first;
    target += first;
    int above = start, below = item < items && channel < inner ? height - start : -BEFORE;
#define INSIDE(row, v) (((row) >= 0 || above >= -(row)) && (row) < below && (!(v) || span * SPAN + (v) < width))
#define AT(tensor, row, v) (tensor + (v) * inner)[(long)(row) * (int)pitch]

    lanes x[ROWS][VECTORS];
    EACH(r, ROWS) EACH(v, VECTORS) {
        // Copied whole, a vector would become a 128-bit integer, which oclgrind cannot run.
        lanes loaded = {unpack(INSIDE(r - BEFORE, v) ? AT(source, r - BEFORE, v) : (packed)0)};
        EACH(l, LANES) x[r][v].lane[l] = loaded.lane[l];
    }
#define ELEMENT(r, column, c) x[r][((column) * CHANNELS + (c)) / LANES].lane[((column) * CHANNELS + (c)) % LANES]

    // An extra slot after the last work-item's holds zeros, and is read for the columns outside the plane.
    local float4 shared[REACH ? SPAN - UNSHARED : 1][CHUNKS][GROUP + 1];
    float down[BEFORE + SPAN + AFTER][DEPTH * CHANNELS];
    EACH(column, SPAN) {
#define SQUARE(r) ELEMENT(r, column, c) * ELEMENT(r, column, c)
        EACH(d, DEPTH) EACH(c, CHANNELS) { WINDOW_SUM(down[BEFORE + column][d * CHANNELS + c], d, SQUARE); }
        if (column < AFTER || column >= SPAN - BEFORE) EACH(i, CHUNKS) {
#define SUM(l) down[BEFORE + column][4 * i + l]
            shared[SHARED_INDEX(column)][i][id] = (float4)(SUM(0), SUM(1), SUM(2), SUM(3));
        }
    }
    if (id < CHUNKS) EACH(column, SPAN - UNSHARED) shared[column][id][GROUP] = 0.0f;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (id < overlap || id >= GROUP - overlap) return;

    EACH(d, DEPTH) {
        // Each chunk is fetched for the first row that needs it, which saves registers.
        EACH(n, BEFORE + SPAN + AFTER) EACH(i, CHUNKS) if (4 * i / CHANNELS == d) {
            int away = (n - BEFORE + SIDE * SPAN) / SPAN - SIDE, column = n - BEFORE - away * SPAN;
            uint neighbour = span + away < spans.x ? id + away * slab.x : GROUP;
            if (!away) continue;
            float4 chunk = shared[SHARED_INDEX(column)][i][neighbour];
            EACH(l, 4) down[n][4 * i + l] = l == 0 ? chunk.x : l == 1 ? chunk.y : l == 2 ? chunk.z : chunk.w;
        }
        EACH(v, VECTORS) {
            lanes sum;
#define COLUMN_SUM(n) down[n][d * CHANNELS + l % CHANNELS]
            EACH(l, LANES) { WINDOW_SUM(sum.lane[l], (v * LANES + l) / CHANNELS, COLUMN_SUM); }
            packed y = pack(divide_by_power(x[BEFORE + d][v].all, sum.all, power));
            if (INSIDE(d, v)) AT(target, d, v) = y;
        }
    }
}
