"""Train with a loss and a metric of your own: python examples/own_loss.py [key=value ...]"""

import sys

import swinmesh
from swinmesh.engine import Classify


class Focal(Classify):
    """Focal loss (Lin et al., 2017), for the soft targets of label smoothing and mixup."""

    def __init__(self, gamma):
        self.gamma = gamma

    def loss(self, logits, targets, images):
        log_p = logits.log_softmax(1)
        return -(targets * (1 - log_p.exp()) ** self.gamma * log_p).sum(1)  # one for each image

    def metrics(self, logits, labels, images):
        return {"confidence": logits.softmax(1).amax(1)}


keys = ["experiment=digits", "train.epochs=10", "run.dir=runs/own_loss", *sys.argv[1:]]
result = swinmesh.train(*keys, task=Focal(gamma=2.0))
print(f"top-1 {result['top1']:.1f} %, at a mean confidence of {result['confidence']:.2f}")
