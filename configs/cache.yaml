# Up to which size does the cache hold the operands?  gpubench run configs/cache.yaml
ops: [add]
sizes: {from: 64KB, to: 64MB, factor: 4}
cache: [cold, warm]
