# The CPU
accelerator: cpu
devices: 1
strategy: auto
