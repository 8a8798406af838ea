# Your own texts: a CSV, TSV, JSON Lines or Parquet file, a folder of them, a folder per class, or a name on the Hub.
source: custom
path: null
tokenizer: bpe # it copes with any script, and with words that train lacks
