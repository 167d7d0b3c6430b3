# Is this machine fast enough? Exit 1 if not; no baseline needed.  gpubench run configs/floors.yaml
sweeps:
  - ops: [triad]
    sizes: [64MB]
  - ops: [matmul]
    sizes: [512]
thresholds:
  rules:                # modest enough for a laptop: put your own figures here
    - {match: {op: triad}, min_gb_per_s: 0.5}
    - {match: {op: matmul}, max_time: 2s}
    - {match: {op: matmul, backend: cuda}, min_gflop_per_s: 100}
