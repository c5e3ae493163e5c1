// Reduces each plane of a tile to `slots` sets of moments. Slot l takes the items l, l + slots, l + 2 · slots and so
// on, so that neighbouring invocations read neighbouring items. The items are the tensor's elements or, if MERGE is
// defined, the moments from an earlier pass.

#include "arithmetic.glsl"
#include "storage.glsl"
#include "moments.glsl"

layout(std430, binding = 1) buffer Partials { Moments partials[]; };

uniform int items_lead;
uniform int partial_lead;
uniform int partial_count;
uniform int plane;
uniform ivec3 slots;
// Whether these slots already hold moments from an earlier tile.
uniform bool resume;

#ifdef MERGE

layout(std430, binding = 0) readonly buffer Items { Moments items[]; };

#define BATCH 4

Moments batch(int at, int last) {
    Moments sum = items[at];
    for (int i = 1; i < BATCH; i++) {
        Moments next = items[min(at + i * slots.x, last)];
        sum = merge(sum, at + i * slots.x <= last ? next : Moments(0.0));
    }
    return sum;
}

#else

layout(std430, binding = 0) readonly buffer Items { uint words[]; };
#ifdef RESIDUAL
layout(std430, binding = 2) readonly buffer Residual { uint residual_words[]; };
#endif

#define BATCH (4 * QUADS)

Moments batch(int at, int last) {
    vec4 x[QUADS];
    for (int i = 0; i < QUADS; i++) {
        uvec4 place = uvec4(min(at + (4 * i + LANES) * slots.x, last));
        x[i] = real(GATHER(words, place));
#ifdef RESIDUAL
        x[i] = decode(encode(x[i] + GATHER(residual_words, place)));
#endif
    }
    return summarize(x, min(quotient(ivec4(last - at), slots).x + 1, BATCH));
}

#endif

void main() {
    int self = int(gl_GlobalInvocationID.x);
    if (self >= partial_count) return;
    int outer = quotient(ivec4(self), slots).x, start = items_lead + outer * plane;

    Moments sum = Moments(0.0);
    if (resume) sum = partials[partial_lead + self];
    for (int at = start + self - outer * slots.x; at < start + plane; at += BATCH * slots.x) {
        sum = merge(sum, batch(at, start + plane - 1));
    }
    partials[partial_lead + self] = sum;
}
