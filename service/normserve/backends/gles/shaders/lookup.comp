// Computes output[i] = table[input[i]] on bytes. Each invocation processes QUADS quads.

#include "arithmetic.glsl"
#include "storage.glsl"
#include "tile.glsl"

layout(std430, binding = 2) readonly buffer Table { uint table[64]; };

shared uint entries[256];

void main() {
    int self = int(gl_LocalInvocationID.x), first = int(gl_WorkGroupID.x) * WIDTH * QUADS + self;

    Quad held[QUADS];
    for (int i = 0; i < QUADS; i++) {
        if (in_tile(first + i * WIDTH)) held[i] = source[first + i * WIDTH];
    }
    for (int i = self; i < 256; i += WIDTH) entries[i] = table[i >> 2] >> 8 * (i & 3) & 0xFFu;
    memoryBarrierShared();
    barrier();

    for (int i = 0; i < QUADS; i++) {
        int quad = first + i * WIDTH;
        if (in_tile(quad)) {
            uvec4 at = unpack_bytes(held[i]);
            uint value = pack_bytes(uvec4(entries[at.x], entries[at.y], entries[at.z], entries[at.w]));
            STORE(target, quad, value);
        }
    }
}
