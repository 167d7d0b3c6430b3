# 200 CUDA cases, a quarter of them at 128 MiB.
backends: [cuda]
sizes: [64KB, 1MB, 16MB, 128MB]
sweeps:
  - ops: [elementwise, reduce, transpose, inverse2x2]
    dtypes: [float16, bfloat16, float32, float64]
  - ops: [elementwise]
    impls: [library]
  - ops: [logical]
