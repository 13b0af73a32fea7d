"""What happens to a training image: its keyed draws, and the batched stage on the device."""
