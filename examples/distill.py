"""Train a teacher, and then a small student of it: python examples/distill.py [key=value ...]"""

import sys

import swinmesh

shared = ["experiment=digits", "train.epochs=10", *sys.argv[1:]]
teacher = swinmesh.train(*shared, "run.dir=runs/teacher")
student = swinmesh.train(
    *shared,
    *["model.width=24", "model.depths=[2,2]", "model.heads=[3,6]"],
    *["task=distill", "task.teacher=runs/teacher", "task.temperature=2"],
    "run.dir=runs/student",
)
print(f"top-1 {student['top1']:.1f} %, and the teacher's {teacher['top1']:.1f} %")
