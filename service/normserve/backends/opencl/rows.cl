// Computes statistics over contiguous rows. A team of 2^order work-items holds a tile of one row in registers, with
// DEPTH aligned vectors per work-item. A RAGGED row starts or ends inside a vector. Its first and last few elements,
// called the edges, are then held one per work-item. The coefficients change with each row (PER_ROW), each vector
// (PER_VECTOR) or each lane (PER_LANE), or else after runs of any length (PER_RUN).

#ifdef RAGGED
#define EDGES 2
#else
#define EDGES 0
#endif

#ifdef PER_LANE  // Such a row is never RAGGED.
typedef table_vector table_item;
#else
typedef float table_item;
#endif

INLINE float lane_sum(floatn x) {
    lanes in = {x};
    float sum = in.lane[0];
    EACH(l, LANES - 1) sum += in.lane[l + 1];
    return sum;
}

// Scales and shifts vector `at` of a tile. The tile's vectors start `body` elements into its row, and the row starts
// `origin` elements into the first kept row.
INLINE floatn weighted(floatn x, global const table_item *table, uint entries, uint origin, uint body, uint at,
                       divisor repeat) {
#if defined(PER_LANE)
    table += (origin + body) / LANES;
    return x * FROM_TABLE(table[at]) + FROM_TABLE((table + entries / LANES)[at]);
#else
#ifdef PER_ROW
    uint i = origin;
#else
    uint i = origin + body + at * LANES;
#endif
    uint j = quotient(i, repeat);
#ifdef PER_RUN
    if (quotient(i + LANES - 1, repeat) != j) {
        lanes y = {x};
        EACH(l, LANES) {
            j = quotient(i + l, repeat);
            y.lane[l] = y.lane[l] * table[j] + table[entries + j];
        }
        return y.all;
    }
#endif
    return x * table[j] + table[entries + j];
#endif
}

#if INPUT >= UINT8
// sum + a · b, over the four bytes of two words.
INLINE int add_products(int sum, uint a, uint b) {
#if PTX >= 61 && INPUT == INT8
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#elif PTX >= 61
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#else
    float4 products = widen(a) * widen(b);
    sum += (int)(products.x + products.y + products.z + products.w);
#endif
    return sum;
}
#endif

KERNEL rows(global const input_vector *source, global const input_vector *residual, global output_vector *target,
            global input_vector *sums, global const table_item *restrict table, global float4 *restrict scratch,
            divisor count, uint columns, uint order, uint tiles, divisor kept, divisor repeat, uint entries,
            float epsilon, float tiny, float zero_point, float a, float b, quantization q) {
    uint id = group_in_turn() * GROUP + get_local_id(0), team = 1 << order, member = id & (team - 1);
#ifdef WHOLE
    uint row = id >> order, tile = 0;
    bool last = true;
#else
    // Neighbouring teams take the same tile of different rows, so that they share its coefficients in the cache.
    uint row = modulo(id >> order, count), tile = quotient(id >> order, count);
    bool last = tile + 1 >= tiles;
#endif
    // A team past the end holds nothing, but must still reach the barriers.
    if (row >= count.x || tile >= tiles) columns = 0;
    // The row starts `lead` elements into the vector that the pointers are moved to.
    uint start = row * columns / LANES, lead = EDGES ? row * columns % LANES : 0;
    source += start;
    target += start;

    // The tile is columns `begin` to `end`, and its `held` vectors start at column `body`.
    uint body = -lead % LANES + tile * team * DEPTH * LANES;
    uint begin = tile ? body : 0, end = last || !columns ? max(columns, body) : body + team * DEPTH * LANES;
    uint held = (end - body) / LANES, place[2] = {begin + member, body + held * LANES + member}, stop[2] = {body, end};
    uint skipped = (lead + body) / LANES;  // the row's vectors before those that the tile holds
#define EACH_HELD(d) EACH(d, DEPTH) if (member + d * team < held)
#define EACH_EDGE(e) EACH(e, EDGES) if (place[e] < stop[e])
#define VECTOR(tensor, d) (tensor + skipped + member)[d * team].all
#define EDGE(tensor, e) tensor[e ? skipped + held : 0].lane[e ? member : lead + member]
#define LOAD(tensor, d) (member + d * team < held ? VECTOR(tensor, d) : (packed)0)
#define LOAD_EDGE(tensor, e) unpack_one(place[e] < stop[e] ? EDGE(tensor, e) : 0)
#define LOAD_FIRST(tensor) unpack_one(columns ? tensor[tile ? skipped : 0].lane[tile ? 0 : lead] : 0)
#define RESCALE(factor) EACH(d, DEPTH) x[d] = pack(unpack(x[d]) * factor); EACH(e, EDGES) edge[e] *= factor

    packed x[DEPTH];
    float edge[2], first = 0.0f;
    EACH(d, DEPTH) x[d] = LOAD(source, d);
    EACH(e, EDGES) edge[e] = LOAD_EDGE(source, e);
#if defined(VARIANCE) && !defined(APPLY) && INPUT < UINT8
    first = LOAD_FIRST(source);
#endif

#ifdef RESIDUAL
    residual += start;
    sums += start;
    packed addend[DEPTH];
    EACH(d, DEPTH) addend[d] = LOAD(residual, d);
    EACH(e, EDGES) edge[e] = unpack_one(pack_one(edge[e] + LOAD_EDGE(residual, e)));
#ifdef VARIANCE
    first = unpack_one(pack_one(first + LOAD_FIRST(residual)));
    barrier(CLK_GLOBAL_MEM_FENCE);  // The sums may overwrite the residual, whose first element every member reads.
#endif
    EACH(d, DEPTH) x[d] = pack(unpack(x[d]) + unpack(addend[d]));
    EACH_HELD(d) VECTOR(sums, d) = x[d];
    EACH_EDGE(e) EDGE(sums, e) = pack_one(edge[e]);
#endif

#ifdef APPLY
    if (!columns) return;
    scaling s = scratch[row];
    if (RESCALES && s.w != 1.0f) { RESCALE(s.w); }
#else
    local term terms[GROUP];
    float size = end - begin, factor = 1.0f;
    moments m;
#if INPUT >= UINT8
    // A work-item's sums of integers are exact. So are its sums about an integer pivot, which are derived from them.
    int sum = 0, squares = 0, elements = 0, pivot = zero_point;
    EACH(d, DEPTH) {
        input_words in = words_of(x[d]);
        EACH(w, INPUT_WORDS) {
            sum = add_products(sum, in.word[w], 0x01010101u);
            squares = add_products(squares, in.word[w], in.word[w]);
        }
    }
    EACH_HELD(d) elements += LANES;
    EACH_EDGE(e) {
        int value = edge[e];
        sum += value;
        squares += value * value;
        elements++;
    }
#ifdef VARIANCE
    pivot = rint(team_sum((term)((float)sum, 0.0f), order, terms).x / fmax(size, 1.0f));
#endif
    int2 share = (int2)(sum - elements * pivot, squares - pivot * (2 * sum - elements * pivot));
    term total = team_sum(convert_float2(share), order, terms);
    m = moments_about(pivot, total.x, total.y, size);
#else
    local int ballot;
    if (RESCALES && !get_local_id(0)) ballot = 0;
    EACH(attempt, 2) {
        float pivot = 0.0f;
        floatn sum = 0.0f, squares = 0.0f;
        term share = 0.0f;
#ifdef VARIANCE
        EACH_HELD(d) if (d < SAMPLED) sum += unpack(x[d]) - first;
        float sampled = clamp(held, 1u, SAMPLED * team) * LANES;
        pivot = first + team_sum((term)(lane_sum(sum), 0.0f), order, terms).x / sampled;
        sum = 0.0f;
#endif
        EACH_HELD(d) {
            floatn centred = unpack(x[d]) - pivot;
            sum += centred;
            squares += centred * centred;
        }
        EACH_EDGE(e) share += (edge[e] - pivot) * (term)(1.0f, edge[e] - pivot);
        term total = team_sum(share + (term)(lane_sum(sum), lane_sum(squares)), order, terms);
        m = moments_about(pivot, total.x, total.y, size);
        if (!RESCALES || attempt) break;
        if (columns) factor = factor_for(m, tiny);
        if (!any_neighbour(factor != 1.0f, order, &ballot)) break;
        RESCALE(factor);
        first *= factor;
    }
#endif
    scaling s = scaling_of(m, epsilon, factor);
#endif

#ifdef MEASURE
    if (columns && !member) scratch[count.x + row * tiles + tile] = marked(m, factor);
#else
    uint origin = modulo(row, kept) * columns;
    EACH_HELD(d) {
        floatn y = NORMALIZED(unpack(x[d]), s.x, s.y, s.z, 1.0f);
        y = weighted(y, table, entries, origin, body, member + d * team, repeat);
        VECTOR(target, d) = pack_output(epilogue(y, a, b), q);
    }
#ifdef RAGGED
    EACH_EDGE(e) {
        uint j = quotient(origin + place[e], repeat);
        float y = NORMALIZED(edge[e], s.x, s.y, s.z, 1.0f) * table[j] + table[entries + j];
        EDGE(target, e) = narrow(activate(y, a, b), OUTPUT, q);
    }
#endif
#endif
}
