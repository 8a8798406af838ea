# A copy of the model on each GPU. For CPU processes: trainer.accelerator=cpu trainer.devices=2
accelerator: auto
devices: auto
strategy: ddp
