"""One module per command: each builds the parts from the config and wires them together."""
