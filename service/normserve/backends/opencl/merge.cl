// Merges the moments of the tiles of each statistic. Scratch memory begins with `count` values of type `scaling`, which
// this kernel writes. After them come `parts` sets of moments per statistic. A team of 2^order work-items handles one
// statistic.

// Converts a tile's moments from the factor that is recorded in their count to `factor`.
INLINE moments converted(moments m, float factor) {
    float undo = m.w < 1.0f ? 1.0f / SHRINK : m.w >= GROW ? 1.0f / GROW : 1.0f;
    m.w *= undo;
    if (undo * factor == 1.0f) return m;
    return (moments)(m.xy * undo * factor, m.z * undo * undo * factor * factor, m.w);
}

// This work-item's part of the sums of x − pivot and of its square. They are added in blocks, so that rounding errors
// do not add up.
INLINE term sums_about(float pivot, float factor, global const moments *part, uint parts, uint member, uint team) {
    term total = 0.0f;
    for (uint start = member; start < parts; start += DEPTH * team) {
        term block = 0.0f;
        for (uint i = start; i < min(parts, start + DEPTH * team); i += team) {
            moments m = converted(part[i], factor);
            float distance = (m.x - pivot) + m.y;
            block += (term)(m.w * distance, m.z + m.w * distance * distance);
        }
        total += block;
    }
    return total;
}

KERNEL merge(global float4 *scratch, uint count, uint parts, uint order, float size, float epsilon, float tiny) {
    local term terms[GROUP];
    local int ballot;
    uint id = get_global_id(0), team = 1 << order, member = id & (team - 1), statistic = id >> order;
    global const moments *part = scratch + count + statistic * parts;
    uint held = statistic < count ? parts : 0;
    if (!get_local_id(0)) ballot = 0;

    float factor = 1.0f;
    moments m;
    for (int attempt = 0;; attempt++) {
        float pivot = 0.0f;
#ifdef VARIANCE
        float first = held ? converted(*part, factor).x : 0.0f;
        pivot = first + team_sum(sums_about(first, factor, part, held, member, team), order, terms).x / size;
#endif
        term total = team_sum(sums_about(pivot, factor, part, held, member, team), order, terms);
        m = moments_about(pivot, total.x, total.y, size);
        if (held && !attempt) factor = factor_for(m, tiny);
        if (!any_neighbour(!attempt && factor != 1.0f, order, &ballot) || attempt) break;
    }
    if (held && !member) scratch[statistic] = scaling_of(m, epsilon, factor);
}
