# The small workloads known from other libraries' examples.

backends: auto
dtypes: [float32]

sweeps:
  - ops: [matmul, add, multiply, transpose]   # on values from -1 to 1
    sizes: [100x100]
  - ops: [matmul]   # checked exactly; `gpubench verify classic` prints A, B, C and the error
    sizes: [4x3x5]
    layout: column
    data: integers  # 0 to 9
    alpha: 1
    beta: 0
  - ops: [subtract, scale, sum, inverse2x2, logical]
    sizes: [100x100]
  - ops: [alloc, roundtrip]
    sizes: [1MB]
    count: 256
  - ops: [roundtrip]
    sizes: [128MB]
    count: 2
