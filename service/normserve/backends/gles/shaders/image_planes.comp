// An Image kernel from NHWC to NCHW, for whole images with CHANNELS channels and a multiple of four pixels. Four pixels
// make CHANNELS quads in either layout, so an invocation rearranges them in registers. It does so QUADS times.

#include "arithmetic.glsl"
#include "storage.glsl"

layout(std430, binding = 0) readonly buffer Source { Quad source[]; };
layout(std430, binding = 1) writeonly buffer Target { OutputQuad target[]; };
layout(std430, binding = 2) readonly buffer Table { float table[]; };

// These count quads. `lead` is where the images begin in the bound ranges, `count` is the size of one channel of all
// the images, and `plane` is the size of one channel of one image.
uniform int lead;
uniform int count;
uniform ivec3 plane;
uniform bool reverse;

void main() {
    int first = int(gl_WorkGroupID.x) * WIDTH * QUADS + int(gl_LocalInvocationID.x);
    if (first >= count) return;

    Quad held[QUADS * CHANNELS];
    for (int i = 0; i < QUADS; i++) {
        int start = lead + min(first + i * WIDTH, count - 1) * CHANNELS;
        for (int c = 0; c < CHANNELS; c++) held[i * CHANNELS + c] = source[start + c];
    }
    for (int i = 0; i < QUADS; i++) {
        int at = first + i * WIDTH;
        if (at >= count) return;
        int start = lead + at + quotient(ivec4(at), plane).x * plane.x * (CHANNELS - 1);
        for (int c = 0; c < CHANNELS; c++) {
            vec4 x;
            for (int l = 0; l < 4; l++) x[l] = decode(held[i * CHANNELS + (l * CHANNELS + c) / 4])[(l * CHANNELS + c) % 4];
            int k = reverse ? CHANNELS - 1 - c : c;
            vec4 y = opaque(x - table[k]) * table[CHANNELS + k] + table[2 * CHANNELS + k];
            target[start + k * plane.x] = encode_output(y);
        }
    }
}
