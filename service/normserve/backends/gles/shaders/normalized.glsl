// The last step of a Statistics kernel, which computes the output from the moments.

uniform float epsilon;
uniform ivec3 repeat;
uniform ivec3 entries;

// The reciprocal of the divisor, for elements that were multiplied by `factor` before they were measured.
vec4 gain(vec4 elements, vec4 sum_of_squares, vec4 factor) {
#ifdef NORM
    return keep_nan(1.0 / max(sqrt(sum_of_squares), epsilon * factor), sum_of_squares);
#else
    return inversesqrt(sum_of_squares / elements + opaque(epsilon * factor) * factor);
#endif
}

vec4 output_of(vec4 x, ivec4 position, vec4 mean_high, vec4 mean_low, vec4 gains) {
#ifdef VARIANCE
    x = opaque(opaque(x - mean_high) - mean_low);
#endif
    ivec4 j = remainder(quotient(position, repeat), entries);
    return epilogue(opaque(x * gains) * coefficients(0, j) + coefficients(1, j));
}
