// The activations of kernels.Function. They use comparisons wherever fmax or clamp would turn a NaN into a number.

INLINE float activate(float x, float a, float b) {
#if defined(IDENTITY)
    return x;
#elif defined(CLAMP)
    x = x < a ? a : x;
    return x > b ? b : x;
#elif defined(LEAKY_RELU)
    return x > 0.0f ? x : a * x;
#elif defined(ELU)
    return x > 0.0f ? x : a * expm1(x);
#elif defined(SOFT_RELU)
    return fmax(x, 0.0f) + log1p(exp(-fabs(x)));
#elif defined(LOGISTIC)
    return 1.0f / (1.0f + exp(-x));
#elif defined(TANH)
    return a * tanh(b * x);
#elif defined(HARD_SWISH)
    return x * (fmin(fmax(x + 3.0f, 0.0f), 6.0f) * (1.0f / 6.0f));
#elif defined(SWISH)
    return x / (1.0f + exp(-a * x));
#elif defined(GELU)
    return x * (0.5f + 0.5f * erf(x * M_SQRT1_2_F));
#elif defined(ABS)
    return fabs(x);
#elif defined(SQUARE)
    return x * x;
#elif defined(SQRT)
    return sqrt(x);
#endif
}

INLINE floatn epilogue(floatn x, float a, float b) {
    lanes y = {x};
    EACH(l, LANES) y.lane[l] = activate(y.lane[l], a, b);
    return y.all;
}
