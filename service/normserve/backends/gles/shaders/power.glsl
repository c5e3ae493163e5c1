// base^−beta as IEEE 754 defines pow. GLSL's is undefined below 0, and loses digits as base moves away from 1.

uniform float beta;
// beta in two parts. The first has so few bits that its product with an exponent is exact.
uniform float beta_high;
uniform float beta_low;
// (−1)^beta: 1, −1, or NaN if beta is no integer.
uniform float negative_power;

// log₂ m for √½ ≤ m ≤ √2, as 2 · atanh((m − 1) / (m + 1)) / ln 2. The built-in's error near 1 is absolute.
vec4 logarithm2(vec4 m) {
    vec4 s = (m - 1.0) / (m + 1.0), t = s * s;
    return s * (2.88539008 + t * (0.96179669 + t * (0.57707802 + t * (0.41219858 + t * 0.32059890))));
}

const uint LEAST_NORMAL_BITS = 0x00800000u;

// Whether each base is finite, and at least the positive number that has these bits.
bool all_from(uint least_bits, vec4 base) {
    return all(lessThan(floatBitsToUint(base) - least_bits, uvec4(0x7F800000u - least_bits)));
}

// `ordinary` promises that each base is a positive normal number.
vec4 inverse_power(vec4 base, bool ordinary) {
    if (beta == 0.75 && ordinary) {
        vec4 root = inversesqrt(base);
        return root * sqrt(root);
    }
    if (beta == 0.0) return vec4(1.0);

    // |base| = m · 2^e. The integer part of beta · e is kept separate, because adding it would cost the fraction its
    // digits.
    ivec4 bits = ivec4(magnitude(base));
    ivec4 e = (bits - 0x3F3504F3) >> 23;
    vec4 product = opaque(beta_high * vec4(e));
    vec4 rest = opaque(beta_low * vec4(e) + beta * logarithm2(intBitsToFloat(bits - (e << 23))));
    vec4 whole = roundEven(product + rest);
    vec4 fraction = clamp(opaque(whole - product) - rest, -1.0, 1.0);
    vec4 y = exp2(fraction) * intBitsToFloat((127 - ivec4(clamp(whole, -128.0, 127.0))) << 23);

    if (ordinary) return y;
    bvec4 zero = lessThan(bits, ivec4(0x00800000)), infinite = equal(bits, ivec4(0x7F800000));
    y = mix(y, vec4(beta > 0.0 ? INFINITY : 0.0), zero);
    y = mix(y, vec4(beta > 0.0 ? 0.0 : INFINITY), infinite);
    vec4 factor = mix(vec4(negative_power), vec4(floatBitsToInt(negative_power) < 0 ? -1.0 : 1.0), infinite);
    return keep_nan(mix(y, y * factor, lessThan(base, vec4(0.0))), base);
}
