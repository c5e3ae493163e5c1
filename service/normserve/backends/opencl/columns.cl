// Computes statistics along the middle axis of [outer, rows, line], where `line` counts vectors and each lane has its
// own moments. A work-group holds a tile in registers. The tile is 2^order vectors wide, and each work-item holds DEPTH
// rows of it. `columns` neighbouring lanes share a statistic, and if that is more than one, merge.cl merges their
// moments.
//
// Work-groups never wait for each other. Waiting would allow wider and faster tiles, but OpenCL does not promise that
// work-groups run at the same time, so the kernel could hang.

// A tile may be narrower than a cache line, and the neighbouring tiles need the rest of the line. So on NVIDIA this
// load tells the cache to fetch the whole line at once.
INLINE packed load_with_line(global const packed *source) {
#if PTX >= 75 && INPUT_VECTOR_BYTES == 8
    packed x;
    asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(x.x), "=r"(x.y) : "l"(source));
    return x;
#else
    return *source;
#endif
}

KERNEL columns(global const packed *source, global packed_output *target, global const float *restrict table,
               global float4 *restrict scratch, uint outers, uint rows, uint order, divisor line, divisor tiles,
               uint kept, divisor columns, divisor repeat, uint entries,
               float epsilon, float tiny, float zero_point, float a, float b, quantization q) {
    uint id = get_local_id(0), width = 1 << order, team = GROUP >> order, member = id >> order;
    uint stripe = group_in_turn() * width + (id & (width - 1)), column = modulo(stripe, line);
    uint outer = quotient(quotient(stripe, line), tiles), tile = modulo(quotient(stripe, line), tiles);
    uint start = tile * team * DEPTH;
    // A work-item past the end holds nothing, but must still reach the barriers.
    uint held = outer < outers ? min(team * DEPTH, rows - start) : 0;
    source += (outer * rows + start) * line.x + column;
    target += (outer * rows + start) * line.x + column;
#define EACH_HELD(d) EACH(d, DEPTH) if (member + d * team < held)

#if defined(VARIANCE) && !defined(APPLY)
    packed first = held ? *source : (packed)0;
#endif
    packed x[DEPTH];
    EACH(d, DEPTH) x[d] = member + d * team < held ? load_with_line(source + (member + d * team) * line.x) : (packed)0;

    lanes factor = {(floatn)1.0f};
#ifndef APPLY
    local term terms[GROUP];
    local int ballot;
    if (RESCALES && !id) ballot = 0;
    lanes centre, sum, squares;
#define MOMENTS(l) moments_about(centre.lane[l], sum.lane[l], squares.lane[l], held)
    // Unlike rows.cl, this never rescales `x` in place, because NVIDIA's compiler would then spill it from registers.
    EACH(attempt, 2) {
        centre.all = sum.all = squares.all = 0.0f;
#ifdef VARIANCE
        centre.all = VALUE(unpack(first), factor.all);
        EACH_HELD(d) if (d < SAMPLED) sum.all += VALUE(unpack(x[d]), factor.all) - centre.all;
        centre.all += reduce(sum.all, id, width, terms) * (1.0f / min(held, SAMPLED * team));
        sum.all = 0.0f;
#endif
        EACH_HELD(d) {
            floatn centred = VALUE(unpack(x[d]), factor.all) - centre.all;
            sum.all += centred;
            squares.all += centred * centred;
        }
#ifdef VARIANCE
        sum.all = reduce(sum.all, id, width, terms);
#endif
        squares.all = reduce(squares.all, id, width, terms);
        if (!RESCALES || attempt) break;
        bool again = false;
        if (held) EACH(l, LANES) {
            factor.lane[l] = factor_for(MOMENTS(l), tiny);
            again |= factor.lane[l] != 1.0f;
        }
        if (!any_in_group(again, &ballot)) break;
    }
#endif
    if (member >= held) return;

#ifdef MEASURE
    if (!member) EACH(l, LANES) {
        uint i = column * LANES + l, statistic = outer * kept + quotient(i, columns);
        scratch[outers * kept + (statistic * tiles.x + tile) * columns.x + modulo(i, columns)] =
            marked(MOMENTS(l), factor.lane[l]);
    }
#else
    lanes pivot, gain, bias, scale, shift;
    EACH(l, LANES) {
        uint i = column * LANES + l, j = quotient(i, repeat);
#ifdef APPLY
        scaling s = scratch[outer * kept + quotient(i, columns)];
        factor.lane[l] = s.w;
#else
        scaling s = scaling_of(MOMENTS(l), epsilon, factor.lane[l]);
#endif
        pivot.lane[l] = s.x;
        gain.lane[l] = s.y;
        bias.lane[l] = s.z;
        scale.lane[l] = table[j];
        shift.lane[l] = table[entries + j];
    }
    EACH_HELD(d) {
        floatn y = NORMALIZED(unpack(x[d]), pivot.all, gain.all, bias.all, factor.all) * scale.all + shift.all;
        target[(member + d * team) * line.x] = pack_output(epilogue(y, a, b), q);
    }
#endif
}
