// A window of any size down the middle axis of [outer, length, line]. One over two axes is two launches: the first
// leaves its sums in scratch memory (TO_SUMS), and the second adds those up along the other axis (FROM_SUMS).

// Terms are added in blocks of this many. In one running sum, the rounding errors of 255 equal terms would add up.
#define TAPS 16

KERNEL window_loop(global const packed *restrict source, global packed *restrict target, global floatn *restrict sums,
                   uint vectors, divisor length, divisor line, uint before, uint after, power_numbers power) {
    uint at = get_global_id(0);
    if (at >= vectors) return;
    uint position = modulo(quotient(at, line), length);
    uint i = at - min(before, position) * line.x, last = at + min(after, length.x - 1 - position) * line.x;
    floatn sum = 0.0f;
    while (i <= last) {
        floatn block = 0.0f;
        for (uint tap = 0; tap < TAPS && i <= last; tap++, i += line.x) {
#ifdef FROM_SUMS
            block += sums[i];
#else
            block += squared(source[i]);
#endif
        }
        sum += block;
    }
#ifdef TO_SUMS
    sums[at] = sum;
#else
    target[at] = pack(divide_by_power(unpack(source[at]), sum, power));
#endif
}
