// Sums a window's taps along the width, and also along the height if PLANAR is defined. Each invocation processes one
// quad.
//
// SQUARES  the terms are the tensor's squares; otherwise they are sums that a pass along the other axis left
// RESUME   add to the sums of earlier taps
// FINISH   write x / (kappa + coeff · sum)^beta; otherwise write the sums
// ALIGNED  a quad's elements have the same width and height, so each tap is a whole quad
// GUARDED  write NaN where the base has overflowed and |x| passes `largest_zeroed`
// TINY     kappa is so small that the base may underflow: write NaN where it has

#include "arithmetic.glsl"
#include "storage.glsl"
#include "tile.glsl"
#include "power.glsl"

#ifdef SQUARES
layout(std430, binding = 2) readonly buffer Terms { Quad terms[]; };
#else
layout(std430, binding = 2) readonly buffer Terms { vec4 terms[]; };
#endif
layout(std430, binding = 3) buffer Sums { vec4 sums[]; };

// The first tap of the element at 0 in the bound target is at `terms_offset` in the bound terms.
uniform int terms_offset;
uniform int last_term_quad;
uniform float kappa;
uniform float coeff;
uniform float largest_zeroed;
// kernels.Window.least_base, for a driver that keeps subnormal numbers and for one that takes them for 0.
uniform float least_base;
uniform float least_flushed_base;
uniform float negligible;

struct Axis {
    ivec3 tile_stride;
    ivec3 tile_extent;
    int start;  // where on the axis the first tap of the tile's first element falls
    int extent;
    int taps;
    int stride;
};
uniform Axis width;
uniform Axis height;

ivec4 first_tap(Axis axis, ivec4 position) {
#ifdef ALIGNED
    position = position.xxxx;
#endif
    return axis.start + remainder(quotient(position, axis.tile_stride), axis.tile_extent);
}

bvec4 on_axis(Axis axis, ivec4 place) { return lessThan(uvec4(place), uvec4(axis.extent)); }

// A tap that leaves the bound range has left the axis too, and its value is not used.
vec4 term_quad(int quad) {
#ifdef SQUARES
    return decode(terms[clamp(quad, 0, last_term_quad)]);
#else
    return terms[clamp(quad, 0, last_term_quad)];
#endif
}

vec4 terms_at(int quad, int offset) {
    quad += offset >> 2;
    vec4 x = term_quad(quad);
#ifndef ALIGNED
    if ((offset & 3) != 0) {
        vec4 next = term_quad(quad + 1);
        if ((offset & 2) != 0) {
            x = vec4(x.zw, next.xy);
            next.x = next.z;
        }
        if ((offset & 1) != 0) x = vec4(x.yzw, next.x);
    }
#endif
#ifdef SQUARES
    x *= x;
#endif
    return x;
}

// Sums in blocks of 16 taps. In one running sum, the rounding errors of 255 equal terms would add up.
vec4 sum_along_width(int quad, int offset, ivec4 place) {
    vec4 sum = vec4(0.0);
    for (int begin = 0; begin < width.taps; begin += 16) {
        vec4 block = vec4(0.0);
        for (int tap = begin; tap < min(begin + 16, width.taps); tap++) {
            block += mix(vec4(0.0), terms_at(quad, offset + tap * width.stride), on_axis(width, place + tap));
        }
        sum += block;
    }
    return sum;
}

#ifdef TINY
vec4 divide_by_unusual_power(vec4 x, vec4 base) {
    // ES has no way to ask whether a driver keeps subnormal numbers, so this adds a subnormal square to 0 and looks.
    float root = opaque(TWO_TO(-70));
    float least = floatBitsToUint(root * root + opaque(0.0)) == 0u ? least_flushed_base : least_base;
    vec4 y = x * opaque(inverse_power(base, false));
    vec4 size = mix(vec4(0.0), max(abs(x), abs(y)), lessThan(abs(base), vec4(least)));
    return mix(y, vec4(NAN), greaterThan(size, vec4(negligible)));
}
#endif

void main() {
    int quad = int(gl_GlobalInvocationID.x);
    if (!in_tile(quad)) return;
#ifdef FINISH
    vec4 x = decode(source[quad]);
#endif

    ivec4 position = positions(quad), column = first_tap(width, position);
#ifdef PLANAR
    ivec4 row = first_tap(height, position);
    vec4 sum = vec4(0.0);
    for (int tap = 0; tap < height.taps; tap++) {
        vec4 line = sum_along_width(quad, terms_offset + tap * height.stride, column);
        sum += mix(vec4(0.0), line, on_axis(height, row + tap));
    }
#else
    vec4 sum = sum_along_width(quad, terms_offset, column);
#endif
#ifdef RESUME
    sum += sums[quad];
#endif

#ifdef FINISH
    vec4 base = kappa + coeff * sum, y;
#ifdef TINY
    // This range test replaces the one in the other branch, so TINY does not slow down ordinary values.
    if (all_from(floatBitsToUint(least_flushed_base), base)) y = x * opaque(inverse_power(base, true));
    else y = divide_by_unusual_power(x, base);
#else
    y = x * opaque(inverse_power(base, all_from(LEAST_NORMAL_BITS, base)));
#endif
#ifdef GUARDED
    vec4 at_stake = mix(vec4(0.0), abs(x), equal(magnitude(base), uvec4(0x7F800000u)));
    y = mix(y, vec4(NAN), greaterThan(at_stake, vec4(largest_zeroed)));
#endif
    store(quad, y);
#else
    sums[quad] = is_shared(quad) ? mix(sums[quad], sum, own_lanes(quad)) : sum;
#endif
}
