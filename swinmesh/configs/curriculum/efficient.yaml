# EfficientTrain++ (Wang et al., 2024): ten equal parts of the budget, with ever stronger
# RandAugment. For a model of 224 px and window 7, these scales are 96 and 160 px.
phases:
  - {scale: 0.4286, magnitude: 0}
  - {scale: 0.4286, magnitude: 1}
  - {scale: 0.7143, magnitude: 2}
  - {scale: 0.7143, magnitude: 3}
  - {scale: 0.7143, magnitude: 4}
  - {scale: 0.7143, magnitude: 5}
  - {scale: 1.0, magnitude: 6}
  - {scale: 1.0, magnitude: 7}
  - {scale: 1.0, magnitude: 8}
  - {scale: 1.0, magnitude: 9}
