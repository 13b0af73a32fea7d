name: tiny
width: 96
depths: [2, 2, 6, 2]
heads: [3, 6, 12, 24]
drop_path: 0.2
