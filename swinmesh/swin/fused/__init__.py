"""The fused form: each branch as one operator, with a hand-written backward."""
