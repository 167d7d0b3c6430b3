# A gate for pull requests: see docs/ci.md.
#
#   gpubench run configs/ci.yaml -o baseline.csv        on the main branch
#   gpubench run configs/ci.yaml --baseline baseline.csv

backends: [cpu]     # named, so that a runner without it fails and does not pass on nothing
rounds: 5
ops: [ci_op.py:softsign]
sizes: [256KB, 4MB]
cache: warm

thresholds:
  default: 20%      # a shared CPU is noisy; kernels on a GPU of their own can be held to 2%
  rules:
    - {match: {op: softsign, size: 4MB}, max_time: 100ms}   # holds with or without a baseline
