"""Model repositories, on the Hugging Face Hub or in a local folder of the same form."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from swinmesh.errors import UserError
from swinmesh.heartbeat import Wait

WEIGHT_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
"""In the order in which transformers looks for them."""
SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors", ".tar", ".onnx")
_NAME = re.compile(r"(?P<scheme>hf-hub:|hf://)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>.+))?")

Find = Callable[[str], Path | None]
"""Gives a repository's file of that name, or None if it has none."""


class OutOfReach(Exception):
    """A config file that the cache lacks, while the hub cannot be asked for it."""


def in_folder(folder: Path) -> Find:
    return lambda name: folder / name if (folder / name).is_file() else None


def on_hub(name: str) -> Find | None:
    """None if `name` is more likely a mistyped path, which is then never sent to the hub."""
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    if not match["scheme"] and (name.endswith(SUFFIXES) or Path(name).parent.is_dir()):
        return None
    return partial(_download, match["repo"], match["revision"])


def _download(repo: str, revision: str | None, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        with Wait(f"{repo}/{name}", is_progress=True):  # The library has time-outs of its own.
            return Path(hf_hub_download(repo, name, revision=revision))
    except errors.LocalEntryNotFoundError:
        # The cache also remembers which files a repository does not have.
        if name.endswith(".json") and not try_to_load_from_cache(repo, name, revision=revision):
            raise OutOfReach(name) from None
        return None
    except errors.EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UserError(
            f"{repo} is no file or folder here, and the Hugging Face Hub did not give it "
            f"({type(error).__name__}: {str(error).splitlines()[0]}). Check the name; for a "
            "private model, run `hf auth login`."
        ) from error


def first_of(find: Find, names: Iterable[str]) -> Path | None:
    """The first of these files that is at hand."""
    for name in names:
        with suppress(OutOfReach):
            if path := find(name):
                return path
    return None


def timm_config(name: str) -> dict[str, Any]:
    """The config of one of timm's own repositories, from its registry; empty for any other.

    `timm.create_model` caches the weights without it.
    """
    import timm

    match = _NAME.fullmatch(name)
    owner, _, model = match["repo"].partition("/") if match else ("", "", "")
    if owner != "timm" or model not in timm.list_pretrained():
        return {}
    config: Any = timm.models.get_pretrained_cfg(model)
    return {"architecture": model.partition(".")[0], "pretrained_cfg": config.to_dict()}


def read_json(find: Find, name: str) -> dict[str, Any]:
    """A repository's config file; empty if it has none."""
    path = find(name)
    if path is None:
        return {}
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as JSON ({error}); mend or remove it.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no JSON object; mend or remove it.")
    return content
