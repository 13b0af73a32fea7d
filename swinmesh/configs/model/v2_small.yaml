name: v2_small
version: 2
width: 96
depths: [2, 2, 18, 2]
heads: [3, 6, 12, 24]
drop_path: 0.3
window: 8
native_size: 256
