// Loads and stores vectors of LANES elements. Every program begins with this file.
//
// A vector has the type `packed` in the input, `packed_output` in the output, and `floatn` during arithmetic.
// programs.py defines INPUT and OUTPUT as two of the types below, together with their sizes. It also defines these:
//   PTX       The compute capability on NVIDIA's own driver, and 0 on any other.
//   BORROWS   1 if a buffer may be one of the host's arrays.
//   HAS_HALF  1 if the device lists cl_khr_fp16. The macro of that name is not used, because some compilers define it
//             for a device that cannot convert halves.
//
// No kernel casts a pointer. A compiler may assume that pointers to different types never reach the same memory, and
// PoCL then drops stores. Bits change their type through `as_type` or a union, which OpenCL C defines for that purpose.

#if HAS_HALF && !PTX
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif

#define FLOAT32 1
#define FLOAT16 2
#define BFLOAT16 3
#define UINT8 4
#define INT8 5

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
typedef union { float4 all; float lane[4]; } four_lanes;

// LANES coefficients in a table. A buffer is aligned to only 16 bytes, and compilers assume 32 of a float8 argument.
#if LANES == 8
typedef struct { float4 low, high; } table_vector;
#define FROM_TABLE(item) (float8)((item).low, (item).high)
#else
typedef floatn table_vector;
#define FROM_TABLE(item) (item)
#endif

// Narrow elements are loaded as whole words, because compilers split the load of a ushort8 or a uchar16 into several.
typedef uchar bytes1;
typedef ushort bytes2;
typedef uint bytes4;
typedef uint2 bytes8;
typedef uint4 bytes16;
typedef JOIN(bytes, INPUT_BYTES) element;
typedef JOIN(bytes, OUTPUT_BYTES) output_element;
typedef JOIN(bytes, INPUT_VECTOR_BYTES) packed;
typedef JOIN(bytes, OUTPUT_VECTOR_BYTES) packed_output;
#define INPUT_WORDS ((INPUT_VECTOR_BYTES + 3) / 4)
#define OUTPUT_WORDS ((OUTPUT_VECTOR_BYTES + 3) / 4)
typedef union { uint word[INPUT_WORDS]; packed all; } input_words;
typedef union { uint word[OUTPUT_WORDS]; packed_output all; } output_words;

// A vector in a tensor that is accessed both in whole vectors and, at ragged edges, in single elements.
typedef union { packed all; element lane[LANES]; } input_vector;
typedef union { packed_output all; output_element lane[LANES]; } output_vector;

// (1 / scale, zero point) of an integer output.
typedef float2 quantization;

// (d, multiplier, shift) from dispatch.py. The quotient is exact below 2^31.
typedef uint4 divisor;
INLINE uint quotient(uint n, divisor d) { return (mul_hi(n, d.y) + n) >> d.z; }
INLINE uint modulo(uint n, divisor d) { return n - quotient(n, d) * d.x; }

// Converts the one, two or four elements in a word of the input to floats.
INLINE float4 widen(uint word) {
#if INPUT == FLOAT32
    return as_float(word);
#elif INPUT == BFLOAT16
    return (float4)(as_float(word << 16), as_float(word & 0xffff0000u), 0.0f, 0.0f);
#elif INPUT == FLOAT16 && PTX
    float low, high;
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high) : "r"(word));
    return (float4)(low, high, 0.0f, 0.0f);
#elif INPUT == FLOAT16 && HAS_HALF
    return convert_float2(as_half2(word)).xyxy;
#elif INPUT == FLOAT16
    uint2 halves = (uint2)(word, word >> 16), size = halves & 0x7fffu;
    // The exponent bias of float32 is 112 more than that of float16. For an infinity or a NaN, twice that is added,
    // which makes the exponent all ones.
    uint2 bits = (size << 13) + (size < 0x7c00u ? (uint2)(112u << 23) : (uint2)(224u << 23));
    bits = size < 0x400u ? as_uint2(convert_float2(as_int2(size)) * 0x1p-24f) : bits;  // subnormal
    return as_float2(bits | (halves & 0x8000u) << 16).xyxy;
#elif PTX
    // NVIDIA converts integers to floats at an eighth of the usual instruction rate. Instead, the byte is placed in the
    // lowest bits of the float 2^23, which gives 2^23 + byte.
    four_lanes x;
    if (INPUT == INT8) word ^= 0x80808080u;
    EACH(i, 4) {
        uint bits;
        asm("prmt.b32 %0, %1, 0x4b000000, %2;" : "=r"(bits) : "r"(word), "r"(0x7650 + i));
        x.lane[i] = as_float(bits) - (INPUT == INT8 ? 0x1p23f + 128.0f : 0x1p23f);
    }
    return x.all;
#elif INPUT == INT8
    return convert_float4(as_char4(word));
#else
    return convert_float4(as_uchar4(word));
#endif
}

INLINE uint to_float16(float low, float high) {
    uint word;
#if PTX >= 80
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#elif PTX
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(word) : "f"(low), "f"(high));
#elif HAS_HALF
    word = as_uint(convert_half2_rte((float2)(low, high)));
#else
    uint2 bits = as_uint2((float2)(low, high)), size = bits & 0x7fffffffu;
    uint2 halves = min((size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13, (uint2)0x7c00u);
    // The last place of 0.5 in float32 is 2^-24, as is that of a subnormal half, so the addition rounds.
    halves = size < (113u << 23) ? as_uint2(as_float2(size) + 0.5f) - as_uint(0.5f) : halves;
    halves = (size > 0x7f800000u ? (uint2)0x7e00u : halves) | (bits >> 16 & 0x8000u);
    word = halves.x | halves.y << 16;
#endif
    return word;
}

INLINE uint to_bfloat16(float low, float high) {
#if PTX >= 80
    uint word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    float2 x = (float2)(low, high);
    uint2 bits = as_uint2(x);
    // Rounding a NaN's bits could carry into its sign, or leave an infinity.
    bits = isnan(x) ? (uint2)0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    return bits.x | bits.y << 16;
#endif
}

// clamp(round(y / scale) + zero point) for four elements, with ties to even and a NaN taken as 0.
INLINE uint to_bytes(float4 y, quantization q) {
    four_lanes steps = {y * q.x};
#if PTX >= 75
    int code[4];
    uint high, word;
    EACH(i, 4) {
        asm("cvt.rni.s16.f32 %0, %1;" : "=r"(code[i]) : "f"(steps.lane[i]));  // saturates, and turns a NaN into 0
        code[i] += (int)q.y;
    }
#if OUTPUT == INT8
#define PACK_TWO "cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;"
#else
#define PACK_TWO "cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;"
#endif
    asm(PACK_TWO : "=r"(high) : "r"(code[3]), "r"(code[2]), "r"(0));
    asm(PACK_TWO : "=r"(word) : "r"(code[1]), "r"(code[0]), "r"(high));
    return word;
#else
    float lowest = OUTPUT == INT8 ? -128.0f : 0.0f;
    float4 code = clamp(rint(isnan(steps.all) ? (float4)0.0f : steps.all) + q.y, lowest, lowest + 255.0f);
    uint4 bytes = as_uint4(convert_int4(code)) & 0xffu;
    return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
#endif
}

// Packs the first one, two or four of these values into a word of elements of `type`.
INLINE uint narrow(float4 y, int type, quantization q) {
    if (type == FLOAT32) return as_uint(y.x);
    if (type == FLOAT16) return to_float16(y.x, y.y);
    if (type == BFLOAT16) return to_bfloat16(y.x, y.y);
    return to_bytes(y, q);
}

INLINE float4 lanes_from(floatn y, int first) {
    lanes in = {y};
    four_lanes out;
    EACH(i, 4) out.lane[i] = in.lane[(first + i) % LANES];
    return out.all;
}

INLINE input_words words_of(packed x) {
    input_words in = {{0}};
    in.all = x;
    return in;
}

INLINE floatn unpack(packed x) {
#if INPUT == FLOAT32
    return ((union { packed bits; floatn values; }){x}).values;
#else
    input_words in = words_of(x);
    lanes out;
    EACH(w, INPUT_WORDS) {
        four_lanes wide = {widen(in.word[w])};
        EACH(i, LANES / INPUT_WORDS) out.lane[w * LANES / INPUT_WORDS + i] = wide.lane[i];
    }
    return out.all;
#endif
}

// Rounds a vector to the input's type, which must be a float type.
INLINE packed pack(floatn y) {
#if INPUT == FLOAT32
    return ((union { floatn values; packed bits; }){y}).bits;
#else
    input_words out;
    EACH(w, INPUT_WORDS) out.word[w] = narrow(lanes_from(y, 2 * w), INPUT, 0.0f);
    return out.all;
#endif
}

INLINE packed_output pack_output(floatn y, quantization q) {
#if OUTPUT == FLOAT32
    return ((union { floatn values; packed_output bits; }){y}).bits;
#else
    output_words out;
    EACH(w, OUTPUT_WORDS) out.word[w] = narrow(lanes_from(y, w * 4 / OUTPUT_BYTES), OUTPUT, q);
    return out.all;
#endif
}

INLINE float unpack_one(element x) { return widen(x).x; }
INLINE element pack_one(float y) { return narrow(y, INPUT, 0.0f); }

// load_within loads vector `at` of a tensor of `size` elements. The device's own buffers are padded to whole vectors,
// but a borrowed host array may end inside its last vector.
#if BORROWS
__attribute__((noinline)) packed load_start(global const input_vector *source, uint count) {
    input_vector loaded = {(packed)0};
    for (uint l = 0; l < count; l++) loaded.lane[l] = source->lane[l];
    return loaded.all;
}
#endif

INLINE packed load_within(global const input_vector *source, uint at, uint size) {
#if BORROWS
    if (at == size / LANES) return load_start(source + at, size % LANES);
#endif
    return source[at].all;
}

// Tells NVIDIA's cache to evict the stored data first, so that it keeps the input that has not been read yet.
INLINE void store_streaming(global packed_output *target, packed_output y) {
#if PTX && OUTPUT_VECTOR_BYTES == 16
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" :: "l"(target), "r"(y.x), "r"(y.y), "r"(y.z), "r"(y.w));
#else
    *target = y;
#endif
}

// Stores those lanes of vector `at` that lie from element `begin` up to `end`.
#define STORE_WITHIN(vector_type, target, at, begin, end, value) do { \
    vector_type stored = {value}; \
    if ((at) * LANES >= (begin) && ((at) + 1) * LANES <= (end)) { \
        (target)[at].all = stored.all; \
    } else { \
        EACH(l, LANES) if ((at) * LANES + l - (begin) < (end) - (begin)) (target)[at].lane[l] = stored.lane[l]; \
    } \
} while (0)

INLINE void store_within(global input_vector *target, uint at, uint begin, uint end, packed value) {
    STORE_WITHIN(input_vector, target, at, begin, end, value);
}

INLINE void store_output_within(global output_vector *target, uint at, uint end, packed_output value) {
    STORE_WITHIN(output_vector, target, at, 0, end, value);
}
