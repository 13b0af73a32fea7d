kind: imagenet
