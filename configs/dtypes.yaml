# What do narrower types buy in a matrix product?  gpubench run configs/dtypes.yaml
ops: [matmul]
sizes: [512, 2048]
dtypes: [float64, float32, tf32, bfloat16, float16]
timeout: 20
