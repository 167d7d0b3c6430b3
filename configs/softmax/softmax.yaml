# Triton beside PyTorch, ranked. Needs an NVIDIA GPU, torch and triton.
backends: [cuda]
ops: [softmax.py:softmax]
sizes: [4096x1000, 4096x4096]
dtypes: [float32, bfloat16]
