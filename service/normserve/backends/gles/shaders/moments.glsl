// The moments of a set of elements. The mean is HIGH + LOW: one float32 is off by 5e-4 at 1e4.
// Without VARIANCE nothing is centred, and the mean stays 0.

#define Moments vec4
#define ELEMENTS x
#define HIGH y
#define LOW z
#define SQUARES w

// All of the mean `near + offset` that fits moves into HIGH, so that an outlier does not stay the point of reference.
Moments moments_about(float near, float offset, float elements, float sum_of_squares) {
    float mean = opaque(near + offset);
    return Moments(elements, mean, offset - opaque(mean - near), sum_of_squares);
}

// Chan, Golub and LeVeque's update.
Moments merge(Moments one, Moments other) {
    float elements = one.ELEMENTS + other.ELEMENTS, share = other.ELEMENTS / elements;
    float gap = opaque(opaque(other.HIGH - one.HIGH) + opaque(other.LOW - one.LOW));
    float between = opaque(gap * share) * opaque(gap * one.ELEMENTS);
    float sum_of_squares = one.SQUARES + other.SQUARES + between;
    Moments both = moments_about(one.HIGH, opaque(one.LOW + gap * share), elements, sum_of_squares);
    return other.ELEMENTS == 0.0 ? one : one.ELEMENTS == 0.0 ? other : both;
}

// Quad i, with 0 for what lies past the first `elements`. Only if RAGGED may those end within a quad.
vec4 counted(vec4 x, int i, int elements) {
#ifdef RAGGED
    return mix(vec4(0.0), x, lessThan(4 * i + ivec4(0, 1, 2, 3), ivec4(elements)));
#else
    return 4 * i < elements ? x : vec4(0.0);
#endif
}

float sum_of(vec4 x) { return (x.x + x.y) + (x.z + x.w); }

// Of the first `elements` of x, in two passes.
Moments summarize(vec4 x[QUADS], int elements) {
    float near = 0.0, offset = 0.0;
#ifdef VARIANCE
    near = x[0].x;
    vec4 sum = vec4(0.0);
    for (int i = 0; i < QUADS; i++) sum += counted(opaque(x[i] - near), i, elements);
    offset = opaque(sum_of(sum) / float(elements));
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
