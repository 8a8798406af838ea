# Generated reviews with negation. They need no download.
source: synthetic
path: null
