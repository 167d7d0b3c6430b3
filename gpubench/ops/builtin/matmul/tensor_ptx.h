// The instructions of compute capability 8.0 that tensor.cl needs. NVIDIA's OpenCL compiler takes
// inline PTX as CUDA's does. Addresses in shared memory are 32-bit numbers of bytes.

#if defined(DTYPE_FLOAT16)
#define PTX_TYPE "f16"
#else
#define PTX_TYPE "bf16"
#endif

#if CUDA
// Dynamic, because static shared memory ends at 48 KiB.
#define DECLARE_SHARED(name, bytes) extern __shared__ __align__(128) quad name[]
#define SHARED_ADDRESS(pointer) ((u32)__cvta_generic_to_shared(pointer))
#else
// The driver keeps the first bytes for itself. Copies to an array that starts right after them
// straddle the banks' lines of 128 bytes, which halves the kernel's speed.
#define DECLARE_SHARED(name, bytes) local quad name[(bytes) / 16] __attribute__((aligned(128)))
#define SHARED_ADDRESS(pointer) ((u32)(size_t)(pointer))
#endif

// Starts to copy a pack into shared memory. If it is not `inside`, writes zeros and reads nothing.
FUNCTION void start_copy(u32 to, const GLOBAL stored *from, bool inside) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(to), "l"((u64)from), "r"(inside ? 16 : 0)
                 : "memory");
}

// Ends a batch of copies, and waits until at most `pending` of this thread's batches are not done.
#define END_BATCH() asm volatile("cp.async.commit_group;" : : : "memory")
#define AWAIT_BATCHES(pending) asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory")
#define WARP_BARRIER() asm volatile("bar.warp.sync 0xffffffff;" : : : "memory")

// The warp reads four 8 x 8 matrices, and each thread gives the address of one of their 32 rows.
FUNCTION void load_matrices(u32 *to, u32 row, bool transposed) {
    if (transposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(row)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(row)
                     : "memory");
    }
}

// The warp adds the product of a 16 x 16 and a 16 x 8 matrix to 16 x 8 sums.
FUNCTION void multiply_add(real *sums, const u32 *a, const u32 *b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Rounds two sums to 16 bits each, in the order in which they lie in memory.
FUNCTION u32 narrow_pair(const real *sums) {
    u32 bits;
    asm("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(sums[1]), "f"(sums[0]));
    return bits;
}
