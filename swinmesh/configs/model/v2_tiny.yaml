name: v2_tiny
version: 2
width: 96
depths: [2, 2, 6, 2]
heads: [3, 6, 12, 24]
drop_path: 0.2
window: 8
native_size: 256
