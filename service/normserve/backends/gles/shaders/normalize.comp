// Normalizes a tile by the moments that reduce.comp left, QUADS quads to an invocation.

#include "arithmetic.glsl"
#include "storage.glsl"
#include "tile.glsl"
#include "table.glsl"
#include "channels.glsl"
#include "epilogue.glsl"
#include "moments.glsl"
#include "normalized.glsl"

layout(std430, binding = 3) readonly buffer Partials { Moments partials[]; };

uniform int partial_lead;

void main() {
    int first = int(gl_WorkGroupID.x) * WIDTH * QUADS + int(gl_LocalInvocationID.x);

    Quad held[QUADS];
    for (int i = 0; i < QUADS; i++) {
        if (in_tile(first + i * WIDTH)) held[i] = source[first + i * WIDTH];
    }
    for (int i = 0; i < QUADS; i++) {
        int quad = first + i * WIDTH;
        if (in_tile(quad)) {
            ivec4 position = positions(quad), k = partial_lead + channel_of(position);
#ifdef ALIGNED
            k = k.xxxx;
#endif
            // The columns of m are the fields of Moments, each for the four elements.
            mat4 m = transpose(mat4(partials[k.x], partials[k.y], partials[k.z], partials[k.w]));
            store(quad, output_of(decode(held[i]), position, m[1], m[2], gain(m[0], m[3])));
        }
    }
}
