// Computes epilogue((x − centre) · scale + shift). Each invocation processes QUADS quads.

#include "arithmetic.glsl"
#include "storage.glsl"
#include "tile.glsl"
#include "table.glsl"
#include "channels.glsl"
#include "epilogue.glsl"

void main() {
    int first = int(gl_WorkGroupID.x) * WIDTH * QUADS + int(gl_LocalInvocationID.x);

    // All loads come first: the target may be the source, so the compiler cannot move one above a store.
    Quad held[QUADS];
    for (int i = 0; i < QUADS; i++) {
        if (in_tile(first + i * WIDTH)) held[i] = load(first + i * WIDTH);
    }
    for (int i = 0; i < QUADS; i++) {
        int quad = first + i * WIDTH;
        if (in_tile(quad)) {
            store_sum(quad, held[i]);
            ivec4 k = channel_of(positions(quad));
            vec4 centred = opaque(decode(held[i]) - coefficients(0, k));
            store(quad, epilogue(centred * coefficients(1, k) + coefficients(2, k)));
        }
    }
}
