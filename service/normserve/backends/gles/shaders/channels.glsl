// Finds group · channels + channel for a position in a tile of shape [groups, outer, channels, inner].

uniform ivec3 group_size;
uniform ivec3 channels;
uniform ivec3 inner;

ivec4 channel_of(ivec4 position) {
    return quotient(position, group_size) * channels.x + remainder(quotient(position, inner), channels);
}
