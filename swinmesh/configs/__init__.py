"""Hydra groups and the typed schema that checks them."""
