// 16-bit products on NVIDIA's tensor cores, summed in float32.
//
// A group computes TILE_M x TILE_N results in steps of TILE_K, and each warp WARP_M x WARP_N
// of them, in blocks of 16 x 16 x 16. Shared memory holds the operands of STAGES steps, so that
// copies run that far ahead. The operands' lines are whole packs; see pad.cl. With C_PACKS, so
// are the rows of C.

#define BLOCKS_M (WARP_M / 16)
#define BLOCKS_N (WARP_N / 16)
#define BLOCKS_K (TILE_K / 16)
#define A_BYTES (2 * TILE_M * TILE_K)
#define STAGE_BYTES (2 * (TILE_M + TILE_N) * TILE_K)
// A shared tile lies as its operand does. This is the number of packs in one of its lines.
#define LINE(side, along_k) (((along_k) ? TILE_K : (side)) / PACK)
// So many threads copy neighbouring packs. In a longer line each takes several, from one address.
#define RUN(side, along_k) (LINE(side, along_k) < 8 ? LINE(side, along_k) : 8)
#define COPIES(side) ((side) * TILE_K / PACK / THREADS)

#include "tensor_ptx.h"
#include "tensor_results.h"

// The packs of a line are shuffled, so that one pack of each of eight lines covers every bank.
FUNCTION u32 shared_offset(u32 line, u32 index, u32 packs) {
    u32 shuffle = packs >= 8 ? line % 8 : line / (8 / packs) % packs;
    return 16 * (line * packs + (index ^ shuffle));
}

// One thread's share of the copies of an operand.
typedef struct {
    const GLOBAL stored *from;  // its first pack of the next step
    u32 pitch;
    int sides_left, depth_left;  // from that pack to the operand's edge, and to the slice's end
} stream;

FUNCTION stream open_stream(const GLOBAL stored *operand, u32 side, bool along_k, u32 first,
                            u32 extent, u32 k, task work) {
    u32 line = LOCAL_ID / RUN(side, along_k), offset = LOCAL_ID % RUN(side, along_k) * PACK;
    u32 across = first + (along_k ? line : offset), depth = along_k ? offset : line;
    u32 pitch = TILES(along_k ? k : extent, PACK) * PACK;
    u32 start = work.start + depth;
    operand += along_k ? (u64)across * pitch + start : (u64)start * pitch + across;
    stream opened = {operand, pitch, (int)(extent - across), (int)(work.length - depth)};
    return opened;
}

// Starts one of the PARTS parts of a step's copies. What lies outside the operand becomes zeros.
FUNCTION void copy_part(stream *source, u32 tile, u32 side, bool along_k, u32 part) {
    u32 packs = LINE(side, along_k), run = RUN(side, along_k), runs = packs / run;
    u32 to = tile + shared_offset(LOCAL_ID / run, LOCAL_ID % run, packs);
#pragma unroll
    for (u32 i = 0; i < COPIES(side); i++) {
        if (i * PARTS / COPIES(side) != part) continue;
        int lines = i / runs * (THREADS / run), offset = i % runs * run * PACK;
        bool inside = source->sides_left > (along_k ? lines : offset) &&
                      source->depth_left > (along_k ? offset : lines);
        start_copy(to + 16 * packs * lines + 2 * offset,
                   source->from + (u64)lines * source->pitch + offset, inside);
    }
    if (part == PARTS - 1) {
        source->from += along_k ? TILE_K : (u64)TILE_K * source->pitch;
        source->depth_left -= TILE_K;
    }
}

// The row that this thread names when its warp reads its first block, as an offset in the tile.
// `far_side` and `far_depth` choose one of the block's four matrices.
FUNCTION u32 first_row_read(u32 side, bool along_k, u32 first, u32 far_side, u32 far_depth) {
    u32 across = first + 8 * far_side, depth = 8 * far_depth;
    return shared_offset((along_k ? across : depth) + LOCAL_ID % 8,
                         (along_k ? depth : across) / PACK, LINE(side, along_k));
}

// Reads the warp's `count` blocks at one depth.
FUNCTION void read_blocks(u32 (*blocks)[4], u32 count, u32 tile, u32 row, u32 side, bool along_k,
                          u32 depth) {
#pragma unroll
    for (u32 i = 0; i < count; i++) {
        u32 down = along_k ? i : depth, right = along_k ? depth : i;
        u32 offset = (row ^ (32 * right)) + down * 16 * 16 * LINE(side, along_k);
        load_matrices(blocks[i], tile + offset, !along_k);
    }
}

KERNEL(THREADS) tensor(const GLOBAL stored *a, const GLOBAL stored *b, GLOBAL stored *c,
                       GLOBAL real *partials, u32 m, u32 n, u32 k, u32 whole, u32 span, real alpha,
                       real beta) {
    DECLARE_SHARED(memory, STAGES * STAGE_BYTES);
    u32 base = SHARED_ADDRESS(memory);

    task work = task_of_group(m, n, k, whole, span);
    stream a_stream = open_stream(a, TILE_M, A_ALONG_K, work.first.row, m, k, work);
    stream b_stream = open_stream(b, TILE_N, B_ALONG_K, work.first.column, n, k, work);
    u32 warp = LOCAL_ID / 32, lane = LOCAL_ID % 32;
    u32 top = warp / (TILE_N / WARP_N) * WARP_M, left = warp % (TILE_N / WARP_N) * WARP_N;
    u32 a_row = first_row_read(TILE_M, A_ALONG_K, top, lane / 8 % 2, lane / 16);
    u32 b_row = first_row_read(TILE_N, B_ALONG_K, left, lane / 16, lane / 8 % 2);

    // Two of each, so that one depth is read while the one before is multiplied.
    u32 a_blocks[2][BLOCKS_M][4], b_blocks[2][BLOCKS_N][4];
#define COPY(stage, part)                                 \
    copy_part(&a_stream, stage, TILE_M, A_ALONG_K, part); \
    copy_part(&b_stream, stage + A_BYTES, TILE_N, B_ALONG_K, part)
#define READ(stage, depth)                                                                \
    read_blocks(a_blocks[(depth) % 2], BLOCKS_M, stage, a_row, TILE_M, A_ALONG_K, depth); \
    read_blocks(b_blocks[(depth) % 2], BLOCKS_N, stage + A_BYTES, b_row, TILE_N, B_ALONG_K, depth)

#pragma unroll
    for (u32 stage = 0; stage < STAGES - 1; stage++) {
#pragma unroll
        for (u32 part = 0; part < PARTS; part++) {
            COPY(base + stage * STAGE_BYTES, part);
        }
        END_BATCH();
    }
    u32 last = base + (STAGES - 1) * STAGE_BYTES, reading = base, filling = last;
    COPY(filling, 0);
    AWAIT_BATCHES(STAGES - 2);
    BARRIER();
    READ(reading, 0);

    warp_sums sums = {{{0}}};
    for (u32 steps = TILES(work.length, TILE_K); steps > 0; steps--) {
#pragma unroll
        for (u32 depth = 0; depth < BLOCKS_K; depth++) {
            u32 next = (depth + 1) % BLOCKS_K;
            if (next == 0) {
                // The step's last blocks are in registers, so its stage can be filled again.
                END_BATCH();
                AWAIT_BATCHES(STAGES - 2);
                BARRIER();
                filling = reading;
                reading = reading == last ? base : reading + STAGE_BYTES;
            }
            READ(reading, next);
            COPY(filling, next);
#pragma unroll
            for (u32 i = 0; i < BLOCKS_M; i++) {
#pragma unroll
                for (u32 turn = 0; turn < 2 * BLOCKS_N; turn++) {
                    // Back and forth, so that each product shares an operand with the one before.
                    u32 j = i % 2 ? 2 * BLOCKS_N - 1 - turn : turn;
                    multiply_add(sums[i][j], a_blocks[depth % 2][i],
                                 b_blocks[depth % 2][j / 2] + j % 2 * 2);
                }
            }
        }
    }
    END_BATCH();
    AWAIT_BATCHES(0);
    BARRIER();

    if (GROUP_ID >= whole) {
        write_partial_sums(partial_tile(partials, whole) + top * TILE_N + left, sums);
        return;
    }
    u32 row = work.first.row + top, column = work.first.column + left;
    c += (u64)row * n + column;
    scale(sums, c, m - row, n - column, n, alpha, beta);
    write_results(c, m - row, n - column, n, sums,
                  (SHARED_POINTER stored *)memory + warp * WARP_M * STAGED_PITCH);
}
