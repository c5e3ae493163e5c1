// Normalizes a tile with the moments that reduce.comp computed. Each invocation processes QUADS quads.

#include "arithmetic.glsl"
#include "storage.glsl"
#include "tile.glsl"
#include "table.glsl"
#include "channels.glsl"
#include "epilogue.glsl"
#include "moments.glsl"
#include "normalized.glsl"

#ifdef RESIDUAL
#define FREE_BINDING 5
#else
#define FREE_BINDING 3
#endif
layout(std430, binding = FREE_BINDING) readonly buffer Partials { Moments partials[]; };

uniform int partial_lead;

void main() {
    int first = int(gl_WorkGroupID.x) * WIDTH * QUADS + int(gl_LocalInvocationID.x);

    Quad held[QUADS];
    for (int i = 0; i < QUADS; i++) {
        if (in_tile(first + i * WIDTH)) held[i] = load(first + i * WIDTH);
    }
    for (int i = 0; i < QUADS; i++) {
        int quad = first + i * WIDTH;
        if (in_tile(quad)) {
            store_sum(quad, held[i]);
            ivec4 position = positions(quad), k = partial_lead + channel_of(position);
#ifdef ALIGNED
            k = k.xxxx;
#endif
            // The columns of m are the fields of Moments, each for the four elements.
            mat4 m = transpose(mat4(partials[k.x], partials[k.y], partials[k.z], partials[k.w]));
            vec4 x = value_of(held[i]), elements = m[0], factor = vec4(1.0);
#ifdef RESCALES
            if (any(lessThan(elements, vec4(0.0)))) {
                factor = factors_of(elements);
                elements = counts_of(elements);
                x = opaque(x * factor);
            }
#endif
            store(quad, output_of(x, position, m[1], m[2], gain(elements, m[3], factor)));
        }
    }
}
