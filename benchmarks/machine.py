"""Print the device's name, precision and best matrix rate as a line of JSON."""

import json

import torch
from meter import now

from trl_ext.hardware import has_fast_bf16

on_gpu = torch.cuda.is_available()
bf16 = has_fast_bf16(use_cpu=not on_gpu)
size = 8192 if on_gpu else 2048
matrix = torch.randn(size, size, device="cuda" if on_gpu else "cpu", dtype=torch.bfloat16 if bf16 else torch.float32)
seconds = []
for _ in range(20):
    start = now()
    matrix @ matrix
    seconds.append(now() - start)
name = (
    torch.cuda.get_device_name()
    if on_gpu
    else f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
)
print(json.dumps({"name": name, "bf16": bf16, "flops": 2 * size**3 / min(seconds)}))
