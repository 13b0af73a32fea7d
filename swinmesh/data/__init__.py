"""From files to batches: source, order, augmentation plan, loader, mixup."""
