"""From texts to packed batches: sources, splits, the tokenizer, the token cache and the DataModule."""
