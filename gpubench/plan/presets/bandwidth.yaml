# Memory bandwidth, from sizes that fit the cache to 1 GiB.

backends: auto
dtypes: [float32]
timeout: 60         # seconds a case: a slow device skips the largest

sweeps:
  - ops: [copy, scale, add, triad, dot, transpose]
    sizes: {from: 1MB, to: 1GB, factor: 4}    # the bytes of one operand
  - ops: [copy]
    sizes: {from: 64KB, to: 256MB, factor: 4}
    cache: [cold, warm]                       # warm reuses its buffers, and so shows the caches
