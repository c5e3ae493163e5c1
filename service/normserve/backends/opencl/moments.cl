// What the statistics kernels share.
//
// Precision. A mean is kept as pivot + offset, because one float32 is too coarse for values such as 1e4 + noise. The
// pivot is first + mean(x − first) over a sample of the values. That is exact for constant values, and is near the mean
// even if the first value is an outlier. The sample is at least an eighth of the values, so offset = mean(x − pivot) is
// at most √7 standard deviations, and Σ(x − pivot)² − count · offset² loses at most three bits. The sample is the
// values that are loaded first, so the pivot is computed while the other loads are still in flight.
//
// Stages. A tile that holds all of a statistic's values reads them once (WHOLE). Otherwise one launch takes each tile's
// moments (MEASURE), merge.cl joins them, and a third launch reads the values again (APPLY).
//
// Range. If the squares overflow or underflow, the values are multiplied by a `factor` of SHRINK or GROW and measured
// again: see rescaling.py. For ordinary data, this check costs one comparison and one vote among the work-items.

#define SAMPLED ((DEPTH + 7) / 8)  // How many of each work-item's vectors are in the sample.
#define RESCALES (INPUT == FLOAT32 || INPUT == BFLOAT16)  // The squares of the other types always fit.
#define SHRINK 0x1p-82f
#define GROW 0x1p90f

// (pivot, offset, Σ(x − mean)², count); the first two are 0 unless VARIANCE. In scratch memory the count is multiplied
// by the factor that the values were multiplied by.
typedef float4 moments;
// (pivot, gain, bias = −offset · gain, the factor to multiply the values by first)
typedef float4 scaling;

// From the sums of x − pivot and of its square.
INLINE moments moments_about(float pivot, float sum, float squares, float count) {
#ifdef VARIANCE
    float offset = sum / count;
    return (moments)(pivot, offset, squares - sum * offset, count);
#else
    return (moments)(0.0f, 0.0f, squares, count);
#endif
}

INLINE float factor_for(moments m, float tiny) {
    if (!(fabs(m.z) < 0x1p100f)) return SHRINK;
    return fabs(m.z) < tiny * m.w && fabs(m.x) < 0x1p-20f ? GROW : 1.0f;
}

INLINE moments marked(moments m, float factor) { return (moments)(m.xyz, m.w * factor); }

INLINE scaling scaling_of(moments m, float epsilon, float factor) {
#ifdef NORM
    float norm = sqrt(m.z), least = epsilon * factor, gain = 1.0f / (norm < least ? least : norm);
#else
    float gain = rsqrt(m.z / m.w + epsilon * factor * factor);
#endif
    return (scaling)(m.x, gain, -m.y * gain, factor);
}

// The value that enters the moments for an unpacked element. With VARIANCE, the zero point cancels and is not
// subtracted.
#if RESCALES
#define VALUE(x, factor) ((x) * (factor))
#elif INPUT >= UINT8 && !defined(VARIANCE)
#define VALUE(x, factor) ((x) - zero_point)
#else
#define VALUE(x, factor) (x)
#endif

#ifdef VARIANCE
#define NORMALIZED(x, pivot, gain, bias, factor) ((VALUE(x, factor) - (pivot)) * (gain) + (bias))
#else
#define NORMALIZED(x, pivot, gain, bias, factor) (VALUE(x, factor) * (gain))
#endif

// APPLY takes the work-groups in reverse, so that it starts on what MEASURE has left in the cache.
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

// Each work-item passes its own `slot`, and gets the sum over all slots that are equal to it modulo `width`, which is a
// power of two. When the kernel runs in place, the first barrier also ensures that every work-item has loaded the
// statistic's first element before any result overwrites it.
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

// Whether any work-item of the group votes yes. `ballot` must have been cleared before an earlier barrier.
INLINE bool any_in_group(bool vote, local int *ballot) {
    if (vote) atomic_or(ballot, 1);
    barrier(CLK_LOCAL_MEM_FENCE);
    return *ballot;
}

// A team is the 2^order consecutive work-items that share one statistic. `team_sum` adds over a team, and
// `any_neighbour` votes among all the work-items that must call `team_sum` together.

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

INLINE bool any_neighbour(bool vote, uint order, local int *ballot) {
    if (order > 5) return 1u << order == GROUP ? vote : any_in_group(vote, ballot);
    uint any = vote;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; vote.sync.any.pred p, p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "+r"(any));
    return any;
}

#else

INLINE term team_sum(term value, uint order, local term *terms) {
    uint id = get_local_id(0), teams = GROUP >> order;
    return reduce(value, (id & ((1 << order) - 1)) * teams + (id >> order), teams, terms);
}

INLINE bool any_neighbour(bool vote, uint order, local int *ballot) { return any_in_group(vote, ballot); }

#endif
