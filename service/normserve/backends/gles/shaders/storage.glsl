// Tensors are loaded and stored in quads of four elements. ES 3.1 has no 8-bit or 16-bit storage, so such elements are
// packed into 32-bit words. INPUT and OUTPUT are each one of the types below. `Quad` is a quad as the input stores it,
// and `OutputQuad` is a quad as the output stores it.

#define FLOAT32 1
#define FLOAT16 2
#define BFLOAT16 3
#define UINT8 4
#define INT8 5

// For an integer output, these are 1 / scale and the zero point.
uniform float multiplier;
uniform int output_zero_point;

const ivec4 LANES = ivec4(0, 1, 2, 3);

uvec2 pack_halves(uvec4 halves) { return halves.xz | halves.yw << 16; }
uint pack_bytes(uvec4 bytes) { return bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24; }
uvec4 unpack_bytes(uint word) { return uvec4(word) >> 8 * LANES & 0xFFu; }

// Rounds to nearest even by hand, because packHalf2x16 may round in any direction.
uvec2 to_float16(vec4 x) {
    uvec4 bits = magnitude(x);
    uvec4 normal = min((bits - 0x37FFF001u + (bits >> 13 & 1u)) >> 13, 0x7C00u);
    // The last place of 0.5 in float32 is 2⁻²⁴, as is that of a subnormal half, so the addition rounds.
    uvec4 subnormal = floatBitsToUint(abs(x) + 0.5) - 0x3F000000u;
    uvec4 rounded = mix(normal, subnormal, lessThan(bits, uvec4(0x38800000u)));
    return pack_halves(mix(rounded, uvec4(0x7E00u), is_nan(x)) | (floatBitsToUint(x) >> 16 & 0x8000u));
}

uvec2 to_bfloat16(vec4 x) {
    uvec4 bits = floatBitsToUint(x);
    return pack_halves(mix((bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16, uvec4(0x7FC0u), is_nan(x)));
}

// clamp(round(y / scale) + zero point), with ties to even and a NaN taken as 0.
uint to_bytes(vec4 y, int lowest) {
    vec4 steps = clamp(y * multiplier, float(lowest - output_zero_point), float(lowest + 255 - output_zero_point));
    // The last place of 1.5 · 2²³ is 1, so the addition rounds, and leaves the whole number in the low bits.
    uvec4 whole = mix(floatBitsToUint(steps + 12582912.0), uvec4(0u), is_nan(y));
    return pack_bytes(whole + uint(output_zero_point) & 0xFFu);
}

// `encode` rounds to the input's type, which only a residual's sum needs.
#if INPUT == FLOAT32
#define Quad vec4
#define PER_WORD 1
vec4 decode(Quad quad) { return quad; }
#define encode(x) opaque(x)
#elif INPUT == FLOAT16
#define Quad uvec2
#define PER_WORD 2
vec4 decode(Quad quad) { return vec4(unpackHalf2x16(quad.x), unpackHalf2x16(quad.y)); }
#define encode(x) to_float16(x)
#elif INPUT == BFLOAT16
#define Quad uvec2
#define PER_WORD 2
vec4 decode(Quad quad) { return uintBitsToFloat(uvec4(quad << 16, quad & 0xFFFF0000u).xzyw); }
#define encode(x) to_bfloat16(x)
#else
#define Quad uint
#define PER_WORD 4
vec4 decode(Quad quad) { return INPUT == INT8 ? vec4(ivec4(quad) << 24 - 8 * LANES >> 24) : vec4(unpack_bytes(quad)); }
#endif

#if OUTPUT == FLOAT32
#define OutputQuad vec4
#define encode_output(y) (y)
#elif OUTPUT == FLOAT16
#define OutputQuad uvec2
#define encode_output(y) to_float16(y)
#elif OUTPUT == BFLOAT16
#define OutputQuad uvec2
#define encode_output(y) to_bfloat16(y)
#else
#define OutputQuad uint
#define encode_output(y) to_bytes(y, OUTPUT == INT8 ? -128 : 0)
#endif

// The elements at four places of the input, from a block of words.
#define WORD(words, at) words[at / uint(PER_WORD)]
#define GATHER(words, at) decode_each(uvec4(WORD(words, at.x), WORD(words, at.y), WORD(words, at.z), WORD(words, at.w)), at)

vec4 decode_each(uvec4 words, uvec4 at) {
#if PER_WORD == 1
    return uintBitsToFloat(words);
#elif PER_WORD == 2
    return decode(pack_halves(words >> 16u * (at & 1u) & 0xFFFFu));
#else
    return decode(pack_bytes(words >> 8u * (at & 3u) & 0xFFu));
#endif
}

// Returns `fresh` in the chosen lanes, and the unchanged bits of `old` in the others.
vec4 blend(vec4 old, vec4 fresh, bvec4 chosen) { return mix(old, fresh, chosen); }
uvec2 blend(uvec2 old, uvec2 fresh, bvec4 chosen) { return old ^ (old ^ fresh) & pack_halves(uvec4(chosen) * 0xFFFFu); }
uint blend(uint old, uint fresh, bvec4 chosen) { return old ^ (old ^ fresh) & pack_bytes(uvec4(chosen) * 0xFFu); }
