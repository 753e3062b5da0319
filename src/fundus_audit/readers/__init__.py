"""The reader study: a page that people grade photographs in, and the analysis of their answers."""
