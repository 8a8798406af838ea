# The Large Movie Review Dataset (Maas et al. 2011), from the Hub or from a folder.
source: imdb
path: ${oc.env:SKIPNORM_IMDB,stanfordnlp/imdb}
