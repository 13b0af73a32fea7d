"""Where samples are kept: sources, the index of their files, and the cache."""
