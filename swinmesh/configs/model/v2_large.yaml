name: v2_large
version: 2
width: 192
depths: [2, 2, 18, 2]
heads: [6, 12, 24, 48]
drop_path: 0.2
window: 12
native_size: 192
