# One GPU if there is one, or else the CPU
accelerator: auto
devices: 1
strategy: auto
