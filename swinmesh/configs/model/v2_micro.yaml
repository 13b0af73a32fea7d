name: v2_micro
version: 2
width: 48
depths: [2, 2, 2]
heads: [3, 6, 12]
drop_path: 0.1
patch: 2
window: 4
native_size: 32
