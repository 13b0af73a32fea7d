"""The network and its weight formats: plain modules that know nothing of ranks."""
