# Every step is at full size.
phases: []
