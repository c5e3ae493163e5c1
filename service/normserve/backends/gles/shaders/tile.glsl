// A dispatch writes one tile: `count` elements that begin `lead` elements into the bound range, whose start is aligned.

layout(std430, binding = 0) readonly buffer Source { Quad source[]; };
layout(std430, binding = 1) buffer Target { OutputQuad target[]; };
#ifdef RESIDUAL
layout(std430, binding = 3) readonly buffer Residual { Quad residual[]; };
layout(std430, binding = 4) buffer Sum { Quad sum[]; };
#endif

uniform int lead;
uniform int count;

bool in_tile(int quad) { return 4 * quad + 3 >= lead && 4 * quad < lead + count; }
bool is_shared(int quad) { return 4 * quad < lead || 4 * quad + 4 > lead + count; }
bvec4 own_lanes(int quad) { return lessThan(uvec4(4 * quad - lead + LANES), uvec4(count)); }

// The position in the tile of each element of a quad. An element outside the tile gets the nearest position inside, so
// that looking up its coefficients is safe.
ivec4 positions(int quad) { return clamp(4 * quad - lead + LANES, 0, count - 1); }

// The first and last quads may hold another tile's elements. Tiles run one after another, so this is no race.
#define STORE(block, quad, value) if (is_shared(quad)) value = blend(block[quad], value, own_lanes(quad)); block[quad] = value

void store(int quad, vec4 y) {
    OutputQuad value = encode_output(y);
    STORE(target, quad, value);
}

// `load` gives what the formula sees: with a residual that is the rounded sum, which `store_sum` then stores.
#ifdef RESIDUAL
Quad load(int quad) { return encode(decode(source[quad]) + decode(residual[quad])); }
void store_sum(int quad, Quad value) { STORE(sum, quad, value); }
#else
Quad load(int quad) { return source[quad]; }
void store_sum(int quad, Quad value) {}
#endif
