// How a warp of tensor.cl writes its WARP_M x WARP_N sums. A thread holds two neighbouring sums of
// every 8 x 8 block. The tensor cores idle meanwhile, so few instructions count for much.

typedef real warp_sums[BLOCKS_M][2 * BLOCKS_N][4];

#define LANE (LOCAL_ID % 32)
#define PAIR(sums, down, right) (sums[(down) / 2][right] + (down) % 2 * 2)
#define FOR_EACH_BLOCK(down, right)                                 \
    _Pragma("unroll") for (u32 down = 0; down < WARP_M / 8; down++) \
    _Pragma("unroll") for (u32 right = 0; right < WARP_N / 8; right++)
// One pack more than a row needs, so that eight rows start in different banks.
#define STAGED_PITCH (WARP_N + PACK)
#if 2 * THREADS / 32 * WARP_M * STAGED_PITCH > STAGES * STAGE_BYTES
#error "The results of this tile do not fit in its stages."
#endif

FUNCTION void write_partial_sums(GLOBAL real *first, warp_sums sums) {
    first += LANE / 4 * TILE_N + LANE % 4 * 2;
    FOR_EACH_BLOCK(down, right) {
        float2 pair = {PAIR(sums, down, right)[0], PAIR(sums, down, right)[1]};
        *(GLOBAL float2 *)(first + 8 * (down * TILE_N + right)) = pair;
    }
}

// The warp's part of C starts at `first`. `rows` and `columns` count from there to C's edges.
FUNCTION void scale(warp_sums sums, const GLOBAL stored *first, int rows, int columns, u32 n,
                    real alpha, real beta) {
    FOR_EACH_BLOCK(down, right) {
        PAIR(sums, down, right)[0] *= alpha;
        PAIR(sums, down, right)[1] *= alpha;
    }
    if (beta == 0) return;  // C may then hold anything, NaN included
    FOR_EACH_BLOCK(down, right) {
        int y = 8 * down + LANE / 4, x = 8 * right + LANE % 4 * 2;
        const GLOBAL stored *old = first + (u64)y * n + x;
        if (y < rows && x < columns) PAIR(sums, down, right)[0] += beta * widen(old[0]);
        if (y < rows && x + 1 < columns) PAIR(sums, down, right)[1] += beta * widen(old[1]);
    }
}

// The results pass through shared memory, so that the warp writes along the rows of C.
FUNCTION void write_results(GLOBAL stored *first, int rows, int columns, u32 n, warp_sums sums,
                            SHARED_POINTER stored *staged) {
    FOR_EACH_BLOCK(down, right) {
        u32 at = (8 * down + LANE / 4) * STAGED_PITCH + 8 * right + LANE % 4 * 2;
        *(SHARED_POINTER u32 *)(staged + at) = narrow_pair(PAIR(sums, down, right));
    }
    WARP_BARRIER();
#if C_PACKS
    const int packs = WARP_N / PACK, top = LANE / packs, x = LANE % packs * PACK;
#pragma unroll
    for (int down = 0; down < WARP_M; down += 32 / packs) {
        int y = top + down;
        uint4 bits = *(SHARED_POINTER uint4 *)(staged + y * STAGED_PITCH + x);
        if (y < rows && x < columns) *(GLOBAL uint4 *)(first + (u64)y * n + x) = bits;
    }
#else
#pragma unroll 8
    for (int y = 0; y < WARP_M; y++) {
#pragma unroll
        for (int left = 0; left < WARP_N; left += 32) {
            int x = left + LANE;
            stored value = staged[y * STAGED_PITCH + x];
            if (y < rows && x < columns) first[(u64)y * n + x] = value;
        }
    }
#endif
}
