// A small window over both middle axes of [outer, height, width, inner]. A work-item sums down its own column for
// DEPTH rows, and gets the neighbouring columns' sums through local memory. Work-groups overlap by that reach.
//
// If inner is 1, neighbours are ADJACENT lanes and `width` counts vectors. Otherwise `inner` counts vectors, and is cut
// into slabs so that a work-group spans many positions: neighbours are then `slab` work-items apart.

#ifdef ADJACENT
#define SIDE HALO(REACH)
#else
#define SIDE REACH
#endif
#define WITHIN_REACH(distance) (-BEFORE <= (distance) && (distance) <= AFTER)

// Local memory is free of bank conflicts up to 16 bytes a work-item.
#if LANES == 8
typedef float4 chunk;
#else
typedef floatn chunk;
#endif
#define CHUNKS ((LANES + 3) / 4)
typedef union { floatn all; chunk part[CHUNKS]; float lane[LANES]; } chunks;

KERNEL window_planes(global const packed *restrict source, global packed *restrict target, uint items, uint height,
                     divisor strips, divisor width, uint inner, divisor slabs, divisor slab, float4 power) {
    uint id = get_local_id(0), overlap = SIDE * slab.x;
    uint item = get_group_id(0) * (GROUP - 2 * overlap) + id - overlap;
    uint position = modulo(quotient(item, slab), width), rest = quotient(quotient(item, slab), width);
    uint channel = modulo(rest, slabs) * slab.x + modulo(item, slab), strip = quotient(rest, slabs);
    uint start = modulo(strip, strips) * DEPTH, pitch = width.x * inner;
    uint first = (quotient(strip, strips) * height + start) * pitch + position * inner + channel;
    if (item >= items || channel >= inner) height = 0;

    packed x[BEFORE + DEPTH + AFTER];
    EACH(r, BEFORE + DEPTH + AFTER) x[r] = load_if(start + r - BEFORE < height, source, first + (r - BEFORE) * pitch);
    local chunk shared[DEPTH * CHUNKS * GROUP];
    EACH(d, DEPTH) {
        chunks down = {squared(x[d])};
        EACH(w, BEFORE + AFTER) down.all += squared(x[d + w + 1]);
        EACH(c, CHUNKS) (shared + id)[(d * CHUNKS + c) * GROUP] = down.part[c];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (id < overlap || id >= GROUP - overlap) return;

    EACH(d, DEPTH) {
        lanes sum = {(floatn)0.0f};
        EACH(v, 2 * SIDE + 1) {
            int away = v - SIDE;
            local const chunk *neighbour = shared + (id + away * slab.x);
            chunks down;
            EACH(c, CHUNKS) down.part[c] = neighbour[(d * CHUNKS + c) * GROUP];
            if (away && position + away >= width.x) continue;
#ifdef ADJACENT
            EACH(l, LANES) EACH(k, LANES) if (WITHIN_REACH(away * LANES + k - l)) sum.lane[l] += down.lane[k];
#else
            if (WITHIN_REACH(away)) sum.all += down.all;
#endif
        }
        packed y = pack(divide_by_power(unpack(x[d + BEFORE]), sum.all, power));
        if (start + d < height) target[first + d * pitch] = y;
    }
}
