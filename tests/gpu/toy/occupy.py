"""`occupy.py GIB`, in vLLM's Python: hold all free GPU memory but GIB, until input ends."""

import sys

import torch

free, _ = torch.cuda.mem_get_info()
held = torch.empty(max(0, free - int(float(sys.argv[1]) * 2**30)), dtype=torch.uint8, device="cuda")
print("held", flush=True)
sys.stdin.read()
