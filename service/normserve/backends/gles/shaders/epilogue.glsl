// The activations of normserve.kernels.Function, with the parameters a and b.

uniform float a;
uniform float b;

vec4 exponential(vec4 x) { return exponential2(x * 1.44269504); }

// e^x − 1. Near 0 the subtraction would lose most digits, and a large `a` would magnify that, so a Taylor series is
// used there.
vec4 exponential_less_one(vec4 x) {
    vec4 series = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0))))));
    return opaque(mix(exponential(x) - 1.0, series, lessThan(magnitude(x), uvec4(floatBitsToUint(0.25)))));
}

// 1 / (1 + e^−x), from an exponential that cannot overflow.
vec4 logistic(vec4 x) {
    vec4 e = exponential(-abs(x));
    return mix(vec4(1.0), e, lessThan(x, vec4(0.0))) / (1.0 + e);
}

vec4 epilogue(vec4 x) {
#if defined(IDENTITY)
    return x;
#elif defined(CLAMP)
    return keep_nan(min(max(x, a), b), x);
#elif defined(LEAKY_RELU)
    return mix(a * x, x, greaterThan(x, vec4(0.0)));
#elif defined(ELU)
    return mix(a * exponential_less_one(x), x, greaterThan(x, vec4(0.0)));
#elif defined(SOFT_RELU)
    return keep_nan(max(x, 0.0) + log(1.0 + exponential(-abs(x))), x);
#elif defined(LOGISTIC)
    return logistic(x);
#elif defined(TANH)
    // tanh |t| = −m / (m + 2), with m = e^(−2|t|) − 1. The built-in overflows on some drivers.
    vec4 t = b * x;
    vec4 m = exponential_less_one(-2.0 * abs(t));
    return a * opaque(mix(-m, m, lessThan(t, vec4(0.0))) / (m + 2.0));
#elif defined(HARD_SWISH)
    return x * opaque(clamp(x + 3.0, 0.0, 6.0) / 6.0);
#elif defined(SWISH)
    return x * opaque(logistic(a * x));
#elif defined(GELU)
    // erfc(z) / 2 by Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
    vec4 z = abs(x) * 0.70710678;
    vec4 t = 1.0 / (1.0 + 0.3275911 * z);
    vec4 series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    vec4 tail = 0.5 * series * exponential(-z * z);
    return x * opaque(mix(1.0 - tail, tail, lessThan(x, vec4(0.0))));
#elif defined(ABS)
    return abs(x);
#elif defined(SQUARE)
    return x * x;
#elif defined(SQRT)
    // Compared as bits, because a GPU takes a negative subnormal for 0.
    return mix(sqrt(x), vec4(NAN), greaterThan(floatBitsToUint(x), uvec4(0x80000000u)));
#endif
}
