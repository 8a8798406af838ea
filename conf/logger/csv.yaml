# Writes metrics.csv in the run folder.
kind: csv
