name: v2_base
version: 2
width: 128
depths: [2, 2, 18, 2]
heads: [4, 8, 16, 32]
drop_path: 0.5
window: 8
native_size: 256
