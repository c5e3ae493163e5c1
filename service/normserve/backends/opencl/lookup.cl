// output[i] = table[input[i]], on bytes. A work-item takes DEPTH vectors, a work-group's width apart.

KERNEL lookup(global const input_vector *source, global input_vector *target, global const uint *restrict table,
              uint size) {
    uint id = get_local_id(0), first = get_group_id(0) * GROUP * DEPTH + id, vectors = (size + LANES - 1) / LANES;
    packed x[DEPTH];
    EACH(d, DEPTH) x[d] = first + d * GROUP < vectors ? load_within(source, first + d * GROUP, size) : (packed)0;

    // The table is copied to local memory as 64 words, so that each memory bank holds at most two of them.
    local union { uint words[64]; uchar bytes[256]; } entries;
    for (uint w = id; w < 64 && size; w += GROUP) entries.words[w] = table[w];
    barrier(CLK_LOCAL_MEM_FENCE);

    EACH(d, DEPTH) if (first + d * GROUP < vectors) {
        input_words in = words_of(x[d]), out = {{0}};
        EACH(l, LANES) out.word[l / 4] |= (uint)entries.bytes[in.word[l / 4] >> l % 4 * 8 & 0xffu] << l % 4 * 8;
        store_within(target, first + d * GROUP, 0, size, out.all);
    }
}
