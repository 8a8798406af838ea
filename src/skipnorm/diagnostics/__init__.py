"""Measurements that show why a network trains or fails. None of them changes the training."""
