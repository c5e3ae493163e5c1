// Statistics in one pass, for rows of whole quads that fit in the registers of a team of 2^team_bits invocations.

#include "arithmetic.glsl"
#include "storage.glsl"
#include "tile.glsl"
#include "table.glsl"
#include "epilogue.glsl"
#include "moments.glsl"
#include "normalized.glsl"

uniform int team_bits;
uniform int row_quads;
uniform int row_count;

shared Moments partial[WIDTH];
shared int rows_to_rescale;

void main() {
    int self = int(gl_LocalInvocationID.x), team = 1 << team_bits, member = self & (team - 1);
    int row = int(gl_WorkGroupID.x) * (WIDTH >> team_bits) + (self >> team_bits);
    int start = (lead >> 2) + min(row, row_count - 1) * row_quads, first = start + member;
    int held = row < row_count ? (row_quads - member + team - 1) >> team_bits : 0;

    // The loads overlap because there is no branch between them. A load past the end of the row repeats one of this
    // work group's valid loads.
    Quad loaded[QUADS];
    vec4 x[QUADS];
    for (int i = 0; i < QUADS; i++) loaded[i] = load(start + min(member + i * team, row_quads - 1));
    for (int i = 0; i < QUADS; i++) x[i] = value_of(loaded[i]);

#ifdef RESIDUAL
    // If the sum overwrites the residual, a repeated load may see it. What such a load gives is never used.
    for (int i = 0; i < QUADS; i++) {
        if (i < held) sum[first + i * team] = loaded[i];
    }
#endif

    // If any row's squares overflow or underflow, the whole work group measures again, because every invocation must
    // reach the barriers.
    if (self == 0) rows_to_rescale = 0;
    Moments whole;
    float factor = 1.0;
    for (int attempt = 0; attempt < 2; attempt++) {
        Moments own = measure(x, 4 * held);
        partial[self] = own;
        for (int distance = team >> 1; distance > 0; distance >>= 1) {
            memoryBarrierShared();
            barrier();
            if (member < distance) {
                own = merge_unmarked(own, partial[self + distance]);
                partial[self] = own;
            }
        }
#ifdef RESCALES
        if (attempt == 0 && member == 0 && factor_for(own) != 1.0) atomicAdd(rows_to_rescale, 1);
#endif
        memoryBarrierShared();
        barrier();
        whole = partial[self - member];
#ifdef RESCALES
        if (attempt == 1 || rows_to_rescale == 0) break;
        factor = factor_for(whole);
        for (int i = 0; i < QUADS; i++) x[i] = opaque(x[i] * factor);
        barrier();
#else
        break;
#endif
    }

    vec4 gains = gain(vec4(whole.ELEMENTS), vec4(whole.SQUARES), vec4(factor));
    for (int i = 0; i < QUADS; i++) {
        int quad = first + i * team;
        if (i < held) {
            vec4 y = output_of(x[i], 4 * quad - lead + LANES, vec4(whole.HIGH), vec4(whole.LOW), gains);
            target[quad] = encode_output(y);
        }
    }
}
