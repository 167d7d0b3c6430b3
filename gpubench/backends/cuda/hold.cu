// Keeps a stream busy until the host sets flags[0], so that a batch can be queued whole behind it.
// A host that waits for the device meanwhile would wait for ever: after `patience` cycles the hold
// gives up, and says so in flags[1].
extern "C" __global__ void hold(volatile int *flags, long long patience) {
    long long start = clock64();
    while (!flags[0]) {
        if (clock64() - start > patience) {
            flags[1] = 1;
            return;
        }
    }
}
