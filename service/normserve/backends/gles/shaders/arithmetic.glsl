// GLSL lets a compiler reorder sums and assume that no NaN or infinity occurs. Where that would change a result, these
// functions work on the bits instead.

#define INFINITY uintBitsToFloat(0x7F800000u)
#define NAN uintBitsToFloat(0x7FC00000u)
#define TWO_TO(power) intBitsToFloat(127 + (power) << 23)

// This uniform is never set, so it is 0, but the compiler cannot know that.
uniform uint unknown_zero;

// Returns x unchanged, but forces it to be rounded here. The compiler cannot rearrange arithmetic across this call.
float opaque(float x) { return uintBitsToFloat(floatBitsToUint(x) ^ unknown_zero); }
vec4 opaque(vec4 x) { return uintBitsToFloat(floatBitsToUint(x) ^ unknown_zero); }

uvec4 magnitude(vec4 x) { return floatBitsToUint(x) & 0x7FFFFFFFu; }
bvec4 is_nan(vec4 x) { return greaterThan(magnitude(x), uvec4(0x7F800000u)); }

// Returns y, with NaN in the lanes where x is NaN.
vec4 keep_nan(vec4 y, vec4 x) { return mix(y, x, is_nan(x)); }

vec4 exponential2(vec4 x) {
    vec4 y = mix(exp2(x), vec4(0.0), lessThan(x, vec4(-126.0)));
    return keep_nan(mix(y, vec4(INFINITY), greaterThanEqual(x, vec4(128.0))), x);
}

// A divisor is (value, multiplier, shift): n / value = (⌊n · multiplier / 2³²⌋ + n) >> shift, for 0 ≤ n < 2³¹.
ivec4 quotient(ivec4 n, ivec3 divisor) {
    uvec4 high, low;
    umulExtended(uvec4(n), uvec4(uint(divisor.y)), high, low);
    return ivec4((high + uvec4(n)) >> divisor.z);
}

ivec4 remainder(ivec4 n, ivec3 divisor) { return n - quotient(n, divisor) * divisor.x; }
