// Vectors of LANES elements: `packed` as they lie in memory, `floatn` as they are computed on.
// PTX is defined, as the compute capability, on NVIDIA's driver only.

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); i++)
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))

#if LANES == 1
typedef float floatn;
#else
typedef JOIN(float, LANES) floatn;
#endif
typedef union { floatn all; float lane[LANES]; } lanes;

// (d, multiplier, shift) from dispatch.py. Exact below 2^31.
typedef uint4 divisor;
INLINE uint quotient(uint n, divisor d) { return (mul_hi(n, d.y) + n) >> d.z; }
INLINE uint modulo(uint n, divisor d) { return n - quotient(n, d) * d.x; }

#ifdef FLOAT32

typedef float element;
typedef floatn packed;
INLINE float widen_one(element x) { return x; }
INLINE element narrow_one(float x) { return x; }
INLINE floatn unpack(packed x) { return x; }
INLINE packed pack(floatn x) { return x; }

#else

// Half types travel two to a word, because compilers split the load of a ushort8.
typedef ushort element;
#if LANES == 8
typedef uint4 packed;
#elif LANES == 4
typedef uint2 packed;
#elif LANES == 2
typedef uint packed;
#else
typedef ushort packed;
#endif

INLINE float2 widen(uint word) {
#if defined(BFLOAT16)
    return (float2)(as_float(word << 16), as_float(word & 0xffff0000u));
#elif PTX
    float low, high;
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high) : "r"(word));
    return (float2)(low, high);
#else
    return vload_half2(0, (const half *)&word);
#endif
}

INLINE uint narrow(float low, float high) {
    uint word;
#if PTX >= 80 && defined(BFLOAT16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#elif PTX >= 80
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#elif defined(BFLOAT16)
    float2 x = (float2)(low, high);
    uint2 bits = as_uint2(x);
    // Rounding a NaN's bits could carry into its sign, or leave an infinity.
    bits = isnan(x) ? (uint2)0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    word = bits.x | bits.y << 16;
#else
    vstore_half2_rte((float2)(low, high), 0, (half *)&word);
#endif
    return word;
}

INLINE float widen_one(element x) { return widen(x).x; }
INLINE element narrow_one(float x) { return narrow(x, 0.0f); }

#if LANES == 1
INLINE floatn unpack(packed x) { return widen_one(x); }
INLINE packed pack(floatn x) { return narrow_one(x); }
#else
typedef union { packed all; uint word[LANES / 2]; } words;

INLINE floatn unpack(packed x) {
    words in = {x};
    lanes out;
    EACH(w, LANES / 2) {
        float2 pair = widen(in.word[w]);
        out.lane[2 * w] = pair.x;
        out.lane[2 * w + 1] = pair.y;
    }
    return out.all;
}

INLINE packed pack(floatn x) {
    lanes in = {x};
    words out;
    EACH(w, LANES / 2) out.word[w] = narrow(in.lane[2 * w], in.lane[2 * w + 1]);
    return out.all;
}
#endif

#endif

// Stores those lanes of vector `at` that lie from element `begin` up to `end`. Loading a vector in which a tensor ends
// needs no such care, because every buffer is padded to 16 bytes.
INLINE void store_within(global packed *target, uint at, uint begin, uint end, floatn y) {
    if (at * LANES >= begin && (at + 1) * LANES <= end) {
        target[at] = pack(y);
    } else {
        lanes out = {y};
        global element *each = (global element *)(target + at);
        EACH(l, LANES) if (at * LANES + l - begin < end - begin) each[l] = narrow_one(out.lane[l]);
    }
}
