# One GPU
accelerator: gpu
devices: 1
strategy: auto
