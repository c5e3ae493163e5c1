// Computes (x − centre[c]) · scale[c] + shift[c], while the channels move to another axis, are reversed (REVERSE), or
// both. The input and the output are each either PLANAR (NCHW) or interleaved (NHWC).
//
// A work-item takes LANES neighbouring pixels of CHANNELS channels, which are CHANNELS whole vectors in either layout,
// and rearranges them in registers. It does so DEPTH times, a work-group's width apart. If the image has more than
// CHANNELS channels (BLOCKS), LANES is 1 and the work-item takes one block of them.

#ifdef REVERSE
#define MIRRORED(c, count) ((count) - 1 - (c))
#else
#define MIRRORED(c, count) (c)
#endif

// These two return the index of a vector. The pixels at `at` fill one vector per channel, and `part` selects one of
// those. One channel of one image is `plane` vectors long.
INLINE uint planar(uint image, uint at, uint part, uint channels, uint plane) {
    return (image * channels + part) * plane + at;
}

INLINE uint interleaved(uint image, uint at, uint part, uint channels, uint plane) {
    return (image * plane + at) * channels + part;
}

KERNEL image(global const packed *restrict source, global packed_output *restrict target,
             global const float *restrict table, uint items, uint channels, divisor plane, divisor blocks,
             quantization q) {
    uint start = get_group_id(0) * GROUP * DEPTH + get_local_id(0), images[DEPTH], at[DEPTH], first[DEPTH];
#ifdef BLOCKS
#define EACH_CHANNEL(c) EACH(c, CHANNELS) if (first[d] + c < channels)
#else
#define EACH_CHANNEL(c) EACH(c, CHANNELS)
    channels = CHANNELS;
#endif
    packed x[DEPTH][CHANNELS];
    EACH(d, DEPTH) {
        uint item = start + d * GROUP;
        at[d] = modulo(item, plane);
        images[d] = quotient(item, plane);
        first[d] = 0;
#ifdef BLOCKS
        first[d] = modulo(images[d], blocks) * CHANNELS;
        images[d] = quotient(images[d], blocks);
#endif
        EACH(c, CHANNELS) x[d][c] = 0;
        if (item < items) EACH_CHANNEL(c) {
#ifdef PLANAR_INPUT
            x[d][c] = source[planar(images[d], at[d], MIRRORED(first[d] + c, channels), channels, plane.x)];
#else
            x[d][c] = source[interleaved(images[d], at[d], MIRRORED(first[d] + c, channels), channels, plane.x)];
#endif
        }
    }

    EACH(d, DEPTH) {
        if (start + d * GROUP >= items) return;
        lanes in[CHANNELS], out[CHANNELS];
        EACH(c, CHANNELS) in[c].all = unpack(x[d][c]);
        EACH_CHANNEL(c) {
            uint k = first[d] + c;
            float centre = table[k], scale = table[channels + k], shift = table[2 * channels + k];
            EACH(l, LANES) {
#ifdef PLANAR_INPUT
                float value = in[c].lane[l];
#else
                int from = l * CHANNELS + MIRRORED(c, CHANNELS);
                float value = in[MIRRORED(from / LANES, CHANNELS)].lane[from % LANES];
#endif
#ifdef PLANAR_OUTPUT
                int to = c * LANES + l;
#else
                int to = l * CHANNELS + c;
#endif
                out[to / LANES].lane[to % LANES] = (value - centre) * scale + shift;
            }
        }
        EACH_CHANNEL(c) {
            packed_output y = pack_output(out[c].all, q);
#ifdef PLANAR_OUTPUT
            store_streaming(target + planar(images[d], at[d], first[d] + c, channels, plane.x), y);
#else
            target[interleaved(images[d], at[d], first[d] + c, channels, plane.x)] = y;
#endif
        }
    }
}
