// What the statistics kernels share.
//
// A mean is kept as pivot + offset, since one float32 is too coarse for values such as 1e4 + noise. The pivot is
// first + mean(x − first): exact for constant values, and near the mean even if the first is an outlier. Then
// offset = mean(x − pivot) is no larger than the deviation, so Σ(x − pivot)² − count · offset² loses no digits.
//
// A tile that holds all of a statistic's values reads them once (WHOLE). Otherwise one launch takes each tile's
// moments (MEASURE), merge.cl joins them, and a third launch reads the values again (APPLY).

typedef float4 moments;  // (pivot, offset, Σ(x − mean)², count); the first two are 0 unless VARIANCE
typedef float4 scaling;  // (pivot, gain, bias = −offset · gain, unused)

// From the sums of x − pivot and of its square.
INLINE moments moments_about(float pivot, float sum, float squares, float count) {
#ifdef VARIANCE
    float offset = sum / count;
    return (moments)(pivot, offset, squares - sum * offset, count);
#else
    return (moments)(0.0f, 0.0f, squares, count);
#endif
}

INLINE scaling scaling_of(moments m, float epsilon) {
#ifdef NORM
    float norm = sqrt(m.z), gain = 1.0f / (norm < epsilon ? epsilon : norm);
#else
    float gain = rsqrt(m.z / m.w + epsilon);
#endif
    return (scaling)(m.x, gain, -m.y * gain, 0.0f);
}

#ifdef VARIANCE
#define NORMALIZED(x, pivot, gain, bias) (((x) - (pivot)) * (gain) + (bias))
#else
#define NORMALIZED(x, pivot, gain, bias) ((x) * (gain))
#endif

// APPLY starts where MEASURE ended, on what is still in the cache.
INLINE uint group_in_turn(void) {
#ifdef APPLY
    return get_num_groups(0) - 1 - get_group_id(0);
#else
    return get_group_id(0);
#endif
}

#ifdef COLUMNS
typedef floatn term;
#else
typedef float2 term;
#endif

// Each work-item has its own `slot`, and gets the sum over the slots that equal it modulo `width`, a power of two.
// The first barrier also keeps any store in place behind every load of a first element.
INLINE term reduce(term value, uint slot, uint width, local term *terms) {
    uint id = get_local_id(0);
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    terms[slot] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    _Pragma("unroll") for (uint count = GROUP; count > 1; count /= 8) {
        uint left = max(count / 8, width);
        if (id < left && left < count) {
            term sum = terms[id];
            EACH(i, 7) if (id + (i + 1) * left < count) sum += terms[id + (i + 1) * left];
            terms[id] = sum;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    return terms[slot & (width - 1)];
}

#if PTX && GROUP >= 32 && !defined(COLUMNS)

INLINE float exchange(float x, uint mask) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+f"(x) : "r"(mask));
    return x;
}

INLINE term warp_sum(term value, uint count) {
    EACH(i, 5) if (1u << i < count) value += (term)(exchange(value.x, 1 << i), exchange(value.y, 1 << i));
    return value;
}

INLINE term team_sum(term value, uint order, local term *terms) {
    value = warp_sum(value, 1 << order);
    if (order <= 5) return value;
    uint id = get_local_id(0), warps = 1 << (order - 5);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (id % 32 == 0) terms[id / 32] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    return warp_sum(terms[(id / 32 & -warps) + (id & (warps - 1))], warps);
}

#else

// The sum over a team: 2^order consecutive work-items.
INLINE term team_sum(term value, uint order, local term *terms) {
    uint id = get_local_id(0), teams = GROUP >> order;
    return reduce(value, (id & ((1 << order) - 1)) * teams + (id >> order), teams, terms);
}

#endif
