"""The ways a dataset can lie on disk. Each module turns one of them into a listing."""
