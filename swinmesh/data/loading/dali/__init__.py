"""The DALI loader: workers read files and lay out the plans, and a pipeline does the pixels."""
