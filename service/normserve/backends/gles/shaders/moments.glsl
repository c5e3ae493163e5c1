// The moments of a set of elements. The mean is kept as HIGH + LOW, because a single float32 can be off by 5e-4 at a
// mean of 1e4. Unless VARIANCE is defined, no mean is subtracted and the stored mean stays 0.
//
// If a set's squares overflow or underflow, it is measured again with its elements multiplied by SHRINK or GROW: see
// rescaling.py. An invocation that decides this on its own *marks* the moments, by storing −count · factor in ELEMENTS.

#define Moments vec4
#define ELEMENTS x
#define HIGH y
#define LOW z
#define SQUARES w

#if INPUT == FLOAT32 || INPUT == BFLOAT16
#define RESCALES
#endif
#define SHRINK TWO_TO(-82)
#define GROW TWO_TO(90)

uniform float tiny;
uniform float zero_point;

#if INPUT >= UINT8 && !defined(VARIANCE)
vec4 real(vec4 x) { return opaque(x - zero_point); }
#else
vec4 real(vec4 x) { return x; }
#endif
vec4 value_of(Quad quad) { return real(decode(quad)); }

float factor_for(Moments m) {
    if (magnitude(m).SQUARES >= floatBitsToUint(TWO_TO(100))) return SHRINK;
    return m.SQUARES < tiny * m.ELEMENTS && abs(m.HIGH) < TWO_TO(-20) ? GROW : 1.0;
}

Moments marked(Moments m, float factor) {
    m.ELEMENTS *= -factor;
    return m;
}

// For each ELEMENTS value, returns `plain` if it is not marked, `shrunk` if it is marked with SHRINK, and otherwise
// `grown`.
vec4 by_mark(vec4 elements, float plain, float shrunk, float grown) {
    return mix(vec4(plain), mix(vec4(shrunk), vec4(grown), lessThan(elements, vec4(-1.0))), lessThan(elements, vec4(0.0)));
}

vec4 factors_of(vec4 elements) { return by_mark(elements, 1.0, SHRINK, GROW); }
vec4 inverse_factors_of(vec4 elements) { return by_mark(elements, 1.0, TWO_TO(82), TWO_TO(-90)); }
vec4 counts_of(vec4 elements) { return opaque(abs(elements) * inverse_factors_of(elements)); }

// Returns unmarked moments, as if the elements had been multiplied by `factor`. SQUARES is multiplied twice, because
// the square of a factor is outside float32's range.
Moments at_factor(Moments m, float factor) {
    float change = opaque(inverse_factors_of(vec4(m.ELEMENTS)).x * factor);
    Moments changed = opaque(m * change);
    return Moments(counts_of(vec4(m.ELEMENTS)).x, changed.HIGH, changed.LOW, opaque(changed.SQUARES * change));
}

// Builds moments with the mean `near + offset`. As much of the mean as fits goes into HIGH, so that later deviations
// are not measured from an outlier.
Moments moments_about(float near, float offset, float elements, float sum_of_squares) {
    float mean = opaque(near + offset);
    return Moments(elements, mean, offset - opaque(mean - near), sum_of_squares);
}

// Chan, Golub and LeVeque's update.
Moments merge_unmarked(Moments one, Moments other) {
    float elements = one.ELEMENTS + other.ELEMENTS, share = other.ELEMENTS / elements;
    float gap = opaque(opaque(other.HIGH - one.HIGH) + opaque(other.LOW - one.LOW));
    float between = opaque(gap * share) * opaque(gap * one.ELEMENTS);
    float sum_of_squares = one.SQUARES + other.SQUARES + between;
    Moments both = moments_about(one.HIGH, opaque(one.LOW + gap * share), elements, sum_of_squares);
    return other.ELEMENTS == 0.0 ? one : one.ELEMENTS == 0.0 ? other : both;
}

Moments merge(Moments one, Moments other) {
    Moments both = merge_unmarked(one, other);
#ifdef RESCALES
    if (min(one.ELEMENTS, other.ELEMENTS) < 0.0 || factor_for(both) != 1.0) {
        float factor = factor_for(both = merge_unmarked(at_factor(one, 1.0), at_factor(other, 1.0)));
        if (factor != 1.0) both = marked(merge_unmarked(at_factor(one, factor), at_factor(other, factor)), factor);
    }
#endif
    return both;
}

// Returns quad i with 0 in the lanes past the first `elements` elements. Those may end inside a quad only if RAGGED is
// defined.
vec4 counted(vec4 x, int i, int elements) {
#ifdef RAGGED
    return mix(vec4(0.0), x, lessThan(4 * i + LANES, ivec4(elements)));
#else
    return 4 * i < elements ? x : vec4(0.0);
#endif
}

float sum_of(vec4 x) { return (x.x + x.y) + (x.z + x.w); }

// Computes the moments of the first `elements` elements of x, in two passes.
Moments measure(vec4 x[QUADS], int elements) {
    float near = 0.0, offset = 0.0;
#ifdef VARIANCE
    near = x[0].x;
    vec4 sum = vec4(0.0);
    for (int i = 0; i < QUADS; i++) sum += counted(opaque(x[i] - near), i, elements);
    offset = opaque(sum_of(sum) / float(max(elements, 1)));
#endif
    vec4 sum_of_squares = vec4(0.0);
    for (int i = 0; i < QUADS; i++) {
#ifdef VARIANCE
        vec4 centred = counted(opaque(x[i] - near) - offset, i, elements);
#else
        vec4 centred = counted(x[i], i, elements);
#endif
        sum_of_squares += centred * centred;
    }
    return moments_about(near, offset, float(elements), sum_of(sum_of_squares));
}

Moments summarize(vec4 x[QUADS], int elements) {
    Moments m = measure(x, elements);
#ifdef RESCALES
    float factor = factor_for(m);
    if (factor != 1.0) {
        for (int i = 0; i < QUADS; i++) x[i] = opaque(x[i] * factor);
        m = marked(measure(x, elements), factor);
    }
#endif
    return m;
}
