// An Image of any shape, from either layout to either. An invocation gathers the elements of one quad of the output.
//
// The output has the shape [images, major, minor]. Channels are the major axis if PLANAR is defined (NCHW), and
// otherwise the minor axis. A dispatch fills one rectangular box of the output, and leaves the elements between the
// box's lines unchanged.

#include "arithmetic.glsl"
#include "storage.glsl"
#include "table.glsl"

layout(std430, binding = 0) readonly buffer Source { uint words[]; };
layout(std430, binding = 1) buffer Target { OutputQuad target[]; };

// The box begins `lead` elements into the bound target, and ends `count` elements later.
uniform int lead;
uniform int count;
uniform ivec3 image_size;
uniform ivec3 line_size;
uniform int minors;
// The position of the box's first element in the bound source, and the source's strides. If the channels are reversed,
// their stride is negative.
uniform int source_start;
uniform int major_step;
uniform int minor_step;

void main() {
    int quad = int(gl_GlobalInvocationID.x);
    ivec4 place = 4 * quad - lead + LANES, nearest = clamp(place, 0, max(count - 1, 0));
    ivec4 image_start = quotient(nearest, image_size) * image_size.x;
    ivec4 major = quotient(nearest - image_start, line_size), minor = nearest - image_start - major * line_size.x;
    bvec4 in_box = bvec4(uvec4(equal(place, nearest)) & uvec4(lessThan(minor, ivec4(minors))));
    if (!any(in_box)) return;

    minor = min(minor, minors - 1);
    uvec4 from = uvec4(source_start + image_start + major * major_step + minor * minor_step);
#ifdef PLANAR
    ivec4 k = major;
#else
    ivec4 k = minor;
#endif
    vec4 y = opaque(GATHER(words, from) - coefficients(0, k)) * coefficients(1, k) + coefficients(2, k);
    OutputQuad value = encode_output(y);
    if (!all(in_box)) value = blend(target[quad], value, in_box);
    target[quad] = value;
}
