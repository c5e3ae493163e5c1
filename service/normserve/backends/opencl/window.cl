// What the window kernels share: x / (kappa + coeff · Σ x²)^beta. They sum each window from its own terms, because a
// sliding sum would lose all precision after one huge value. For a small window, BEFORE and AFTER are compiled in, so
// that its terms stay in registers.

#if PTX  // Only NVIDIA documents the error of its fast log2 and exp2: two units in the last place.
INLINE float quick_log2(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float quick_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
#else
#define quick_log2 log2
#define quick_exp2 exp2
#endif

// The numbers of kernels.Window, in the order in which window.py packs them.
typedef float8 power_numbers;
#define KAPPA s0
#define COEFF s1
#define BETA s2
#define LARGEST_ZEROED s3
#define LEAST_BASE s4
#define NEGLIGIBLE s5
#define QUICK_RANGE s6

#ifdef CAREFUL
__attribute__((noinline)) float over_power(float x, float base, float beta, float largest_zeroed, float least_base,
                                           float negligible) {
    float y = x / pow(base, beta);
    bool overflowed = isinf(base) && fabs(x) > largest_zeroed;
    bool underflowed = fabs(base) < least_base && fmax(fabs(x), fabs(y)) > negligible;
    return overflowed || underflowed ? NAN : y;
}
#endif

// The error of 2^t grows with |t|, so CAREFUL code calls pow from a |t| of QUICK_RANGE on, and wherever t is not finite:
// for a base that is negative, zero, infinite or NaN.
INLINE floatn divide_by_power(floatn x, floatn sum, power_numbers power) {
    lanes in = {x}, base = {power.KAPPA + power.COEFF * sum}, t, y;
    EACH(l, LANES) {
        t.lane[l] = -power.BETA * quick_log2(base.lane[l]);
        y.lane[l] = in.lane[l] * quick_exp2(t.lane[l]);
    }
#ifdef CAREFUL
    bool quick = true;
    EACH(l, LANES) quick &= fabs(t.lane[l]) < power.QUICK_RANGE;
    if (!quick) {
        EACH(l, LANES) if (!(fabs(t.lane[l]) < power.QUICK_RANGE)) {
            y.lane[l] = over_power(in.lane[l], base.lane[l], power.BETA, power.LARGEST_ZEROED, power.LEAST_BASE,
                                   power.NEGLIGIBLE);
        }
    }
#endif
    return y.all;
}

INLINE floatn squared(packed x) { floatn wide = unpack(x); return wide * wide; }

// How many vectors it takes to reach `elements` away on either side.
#define HALO(elements) (((elements) + LANES - 1) / LANES)
#define REACH (BEFORE > AFTER ? BEFORE : AFTER)

// The sum of TERM(k) over window `i` of a line. Windows 2n and 2n + 1 add their common terms first and in the same
// order, so the compiler adds those only once. The sum starts at −0, because the compiler can drop an addition to −0.
#define WINDOW_SUM(sum, i, TERM) \
    sum = -0.0f; \
    EACH(k, BEFORE + AFTER) sum += TERM(((i) | 1) + k); \
    sum += TERM((i) + (i) % 2 * (BEFORE + AFTER))
