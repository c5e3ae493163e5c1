// Statistics down the middle axis of [outer, rows, line], where `line` counts vectors and each lane has moments of
// its own. A work-group holds a tile in registers: 2^order vectors wide, and DEPTH rows for each work-item.
// `columns` neighbouring lanes share a statistic; if that is more than one, merge.cl joins them.

KERNEL columns(global const packed *source, global packed *target, global const float *restrict table,
               global float4 *restrict scratch, uint outers, uint rows, uint order, divisor line, divisor tiles,
               uint kept, divisor columns, divisor repeat, uint entries, float epsilon, float a, float b) {
    uint id = get_local_id(0), width = 1 << order, team = GROUP >> order, member = id >> order;
    uint strand = group_in_turn() * width + (id & (width - 1)), column = modulo(strand, line);
    uint outer = quotient(quotient(strand, line), tiles), tile = modulo(quotient(strand, line), tiles);
    uint start = tile * team * DEPTH;
    // A work-item past the end holds nothing, but must still reach the barriers.
    uint held = outer < outers ? min(team * DEPTH, rows - start) : 0;
    source += (outer * rows + start) * line.x + column;
    target += (outer * rows + start) * line.x + column;
#define EACH_HELD(d) EACH(d, DEPTH) if (member + d * team < held)

    packed x[DEPTH];
    EACH(d, DEPTH) x[d] = member + d * team < held ? source[(member + d * team) * line.x] : (packed)0;

#ifndef APPLY
    local term terms[GROUP];
    lanes centre, sum, squares;
    centre.all = sum.all = squares.all = 0.0f;
#ifdef VARIANCE
    floatn first = unpack(held ? *source : (packed)0);
    EACH_HELD(d) sum.all += unpack(x[d]) - first;
    centre.all = first + reduce(sum.all, id, width, terms) * (1.0f / held);
    sum.all = 0.0f;
#endif
    EACH_HELD(d) {
        floatn centred = unpack(x[d]) - centre.all;
        sum.all += centred;
        squares.all += centred * centred;
    }
#ifdef VARIANCE
    sum.all = reduce(sum.all, id, width, terms);
#endif
    squares.all = reduce(squares.all, id, width, terms);
#define MOMENTS(l) moments_about(centre.lane[l], sum.lane[l], squares.lane[l], held)
#endif
    if (member >= held) return;

#ifdef MEASURE
    if (!member) EACH(l, LANES) {
        uint i = column * LANES + l, statistic = outer * kept + quotient(i, columns);
        scratch[outers * kept + (statistic * tiles.x + tile) * columns.x + modulo(i, columns)] = MOMENTS(l);
    }
#else
    lanes pivot, gain, bias, scale, shift;
    EACH(l, LANES) {
        uint i = column * LANES + l, j = quotient(i, repeat);
#ifdef APPLY
        scaling s = scratch[outer * kept + quotient(i, columns)];
#else
        scaling s = scaling_of(MOMENTS(l), epsilon);
#endif
        pivot.lane[l] = s.x;
        gain.lane[l] = s.y;
        bias.lane[l] = s.z;
        scale.lane[l] = table[j];
        shift.lane[l] = table[entries + j];
    }
    EACH_HELD(d) {
        floatn y = NORMALIZED(unpack(x[d]), pivot.all, gain.all, bias.all) * scale.all + shift.all;
        target[(member + d * team) * line.x] = pack(epilogue(y, a, b));
    }
#endif
}
