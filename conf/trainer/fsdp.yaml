# The weights sharded over the GPUs, with FSDP2
accelerator: auto
devices: auto
strategy: fsdp
