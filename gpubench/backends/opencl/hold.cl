// Keeps a queue busy for a while, so that the launches behind it are ready when their turn comes.
kernel void hold(global uint *state, uint steps) {
    uint x = *state | 1;
    for (uint step = 0; step < steps; step++) x ^= x * x + (x >> 7);
    *state = x;
}
