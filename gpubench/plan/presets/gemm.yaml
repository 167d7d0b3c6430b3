# Matrix products: sizes, dtypes and transposed forms.

backends: auto
ops: [matmul]
timeout: 60         # seconds a case: a slow device skips the largest

sweeps:
  - sizes: {from: 256, to: 8192, factor: 2}
    dtypes: [float32, tf32, float16, bfloat16, float64]
  - sizes: [1024, 4096, 4097, 4096x64x4096]   # in MxNxK, A is M by K and B is K by N
    impls: [kernel, library]                  # our kernel beside the vendor's
  - sizes: [4096]
    trans_a: [false, true]
    trans_b: [false, true]
  - ops: [peak_flops]                         # the ceiling, for the roofline
