"""The work of a loader's worker: read a batch's files, deal with bad ones, follow the plans."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swinmesh.data.augment.draws import Plan, draw_plans
from swinmesh.data.decoding.arrays import checked_image
from swinmesh.data.decoding.decode import BadImage, BlockedImage, as_picture, as_pixels
from swinmesh.data.decoding.raster import AmbiguousImage, Pixels
from swinmesh.data.files import may_pass, patiently
from swinmesh.data.loading.sampler import ClassIndex, substitute
from swinmesh.data.settings import AugmentSettings, DataSettings
from swinmesh.data.storage.source import Source
from swinmesh.runtime import randomness
from swinmesh.runtime.errors import InputFailed, UserError, needing_memory
from swinmesh.runtime.text import one_line

_SUBSTITUTES = 200
_MEMORY_ADVICE = "Lower data.workers, data.max_pixels, data.image_size or train.batch_size."
Transform = Callable[[Any, np.random.Generator], Any]
"""From a whole image and a keyed generator to an image of any size.

RGB comes as a PIL image, and bands as a float array [height, width, bands].
"""


class Request(NamedTuple):
    """The samples that a loader is asked for."""

    samples: NDArray[np.int64]
    epoch: int = 0
    slots: NDArray[np.int64] | None = None
    """Each draw's unique position in its epoch, for a sampler that may repeat a sample."""

    @property
    def keys(self) -> NDArray[np.int64]:
        """What each sample's augmentation is keyed by, besides the seed and the epoch."""
        return self.samples if self.slots is None else self.slots


class Batch(NamedTuple):
    request: Request
    samples: NDArray[np.int64]
    """The samples loaded. Training replaces damaged ones, and evaluation leaves them out."""
    bad: dict[int, str]
    """The reason for each damaged sample that was met."""
    images: Any
    """From a reader, in its loader's own form. From a loader, RGB as uint8 [n, height, width, 3],
    or normalised bands as float32 [n, bands, height, width]."""

    def finished(self, images: Any) -> "Batch":
        """A copy with these images. It has no other view, so the shared memory can be freed."""
        samples, epoch, slots = self.request
        request = Request(samples.copy(), epoch, None if slots is None else slots.copy())
        return Batch(request, self.samples.copy(), self.bad, images)


@dataclass
class Reader(ABC):
    """Turns a request into a batch. Without `augment`, it reads for evaluation."""

    source: Source
    data: DataSettings
    augment: AugmentSettings | None = None
    seed: int = 0
    transform: Transform | None = field(default=None, kw_only=True)
    shrinks: bool = field(default=False, kw_only=True)
    """Whether a JPEG may be decoded at a fraction of its size. The pixels differ a little."""

    @abstractmethod
    def prepare(self, sample: int, content: bytes | Pixels, plan: Plan) -> Any:
        """This loader's work on one sample. Raises BadImage."""

    @abstractmethod
    def collate(self, prepared: list[Any]) -> Any:
        """Join `prepare`'s results into a few arrays, which the main process maps in place."""

    @needing_memory("loading a batch", _MEMORY_ADVICE)
    def __call__(self, request: Request) -> Batch:
        epoch, keys = request.epoch, request.keys
        if self.augment is None:
            plans = [Plan()] * len(keys)
        else:
            plans = draw_plans(self.augment, self.seed, epoch, keys)
        loaded, prepared = [], []
        bad: dict[int, str] = {}
        for wanted, key, plan in zip(request.samples.tolist(), keys.tolist(), plans, strict=True):
            sample = wanted
            for attempt in range(_SUBSTITUTES):
                try:
                    if sample not in bad:
                        work = partial(self._prepared, sample, epoch, key, plan)
                        prepared.append(patiently(work, partial(self.source.name, sample)))
                        loaded.append(sample)
                        break
                except AmbiguousImage as error:
                    raise error.named(self.source.name(sample)) from None
                except BadImage as error:
                    self._check_skippable(sample, error)
                    bad[sample] = str(error)
                if self.augment is None:
                    break
                sample = self._substitute(wanted, epoch, key, attempt)
            else:
                raise UserError(
                    f"Cannot use {self.source.name(wanted)} ({bad[wanted]}), nor any of the images "
                    "tried in its place. Check that the dataset can still be read; "
                    "`swinmesh check-data` lists the damaged files under data.root."
                )
        return Batch(request, np.array(loaded, dtype=np.int64), bad, self.collate(prepared))

    def _check_skippable(self, sample: int, error: BadImage) -> None:
        remedy, key, refusal = "Mend or remove the file", "skip", UserError
        if isinstance(error, BlockedImage):
            remedy, key, refusal = error.remedy, "skip_all", InputFailed
        if self.data.bad_files not in (key, "skip_all"):
            raise refusal(
                f"Cannot use {one_line(self.source.name(sample))}: {error}. {remedy}, or set "
                f"data.bad_files={key} to go on without it."
            ) from None

    def _prepared(self, sample: int, epoch: int, key: int, plan: Plan) -> Any:
        content = read(self.source, sample)
        if self.transform is not None:
            content = self._transformed(content, sample, epoch, key)
        return self.prepare(sample, content, plan)

    def _transformed(self, content: bytes | Pixels, sample: int, *counters: int) -> Any:
        """Raises BadImage if the content is damaged."""
        origin = f"The transform of {self.source.name(sample)}"
        result = self._call(partial(as_picture, content, self.data), origin, *counters)
        image = checked_image(result, origin)
        if isinstance(image, np.ndarray) and (image.dtype != np.uint8 or image.shape[2] > 4):
            raise UserError(
                f"{origin} gives a {image.dtype} image of {image.shape[2]} channels. Leave out "
                "ToTensor and Normalize, and return a PIL image or a uint8 array."
            )
        # The bands are already chosen, so a fourth one can only be transparency.
        return as_pixels(image, self.data.model_copy(update={"bands": None, "alpha": True}))

    def _call(self, decoded: Callable[[], Any], origin: str, *counters: int) -> Any:
        """What the user's transform returns for a newly `decoded` image."""
        assert self.transform is not None
        image, had_torch = decoded(), "torch" in sys.modules
        rng = randomness.generator(self.seed, "transform", *counters)
        seed = int(randomness.bits(self.seed, "global generators", *counters))
        try:
            with randomness.global_seed(seed):
                result = self.transform(image, rng)
        except MemoryError:
            raise
        except Exception as error:
            given = "an array [height, width, bands]" if self.data.is_bands else "an RGB PIL image"
            raise UserError(
                f"{origin} raised {type(error).__name__}: {error}. It is called as "
                f"transform(image, rng), with {given} and a numpy Generator."
            ) from error
        if not had_torch and "torch" in sys.modules:  # It imported torch, which was not seeded.
            return self._call(decoded, origin, *counters)
        return result

    def _substitute(self, wanted: int, epoch: int, key: int, attempt: int) -> int:
        # A substitute from the same class keeps the balance. Later attempts draw from all classes,
        # in case the whole class is damaged.
        if self.data.sampler == "balanced" and attempt < _SUBSTITUTES // 2:
            members = self._classes.members(int(self.source.labels[wanted]))
            return int(members[substitute(self.seed, epoch, key, attempt, len(members))])
        return substitute(self.seed, epoch, key, attempt, len(self.source))

    @cached_property
    def _classes(self) -> ClassIndex:
        return ClassIndex(self.source.labels)


def read(source: Source, sample: int) -> bytes | Pixels:
    """A sample's content. Raises BadImage, or an OSError if the failure may be transient."""
    try:
        return source.read(sample)
    except FileNotFoundError:
        raise BadImage("it is missing") from None
    except PermissionError as error:
        reason = f"it cannot be read ({error.strerror or error})"
        raise BlockedImage(reason, "Mend its permissions") from error
    except OSError as error:
        if may_pass(error):
            raise
        raise BadImage(f"it cannot be read ({error.strerror or error})") from error
