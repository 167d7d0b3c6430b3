# From which size a GPU pays off, transfers included.

backends: auto      # the answer needs the cpu rows as well as a GPU's
dtypes: [float32, float64]
timeout: 30         # seconds a case: a slow device skips the largest

# Only cpu and cuda have `library` impls. For an answer on opencl and webgpu, remove the `impls`
# lines, or use `gpubench run --op matmul,add --breakeven`.
sweeps:
  - ops: [matmul]
    sizes: {from: 16, to: 4096, factor: 2}
    impls: [library]                          # NumPy and CuPy, as a program would call them
  - ops: [add, sum]
    sizes: {from: 1KB, to: 256MB, factor: 4}
    impls: [library]
  - ops: [upload, download]                   # from the result of a sum to the two inputs of add
    sizes: [4B, {from: 1KB, to: 256MB, factor: 4}, 512MB]
    host_memory: pageable                     # as an ordinary array is
