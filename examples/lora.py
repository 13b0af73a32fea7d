"""Fine-tune Swin-T with LoRA: python examples/lora.py data.root=PHOTOS [key=value ...]

It needs `pip install peft`. To use the run afterwards, from this folder:
swinmesh predict checkpoint=RUN images=NEW_PHOTOS model.modify._target_=lora.add_lora
"""

import sys

from peft import LoraConfig, get_peft_model

import swinmesh


def add_lora(model, rank=8):
    """Everything is frozen but the adapters and the head."""
    adapters = LoraConfig(r=rank, lora_alpha=rank, target_modules=["qkv"], modules_to_save=["head"])
    return get_peft_model(model, adapters)


if __name__ == "__main__":
    keys = ["experiment=finetune_folder", "optim.lr=2e-3", "run.dir=runs/lora", *sys.argv[1:]]
    result = swinmesh.train(*keys, model=add_lora)
    print(f"top-1 {result['top1']:.1f} %")
