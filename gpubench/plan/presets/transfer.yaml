# The link between host and device: latency and bandwidth.

backends: auto
timeout: 60         # seconds a case

ops: [upload, download, roundtrip]
sizes: {from: 1KB, to: 256MB, factor: 8}
host_memory: [pinned, pageable]
