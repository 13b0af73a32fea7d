"""Warnings about labels, splits and images that lie unused, with the keys that would use them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from swinmesh.data.formats import imagenet
from swinmesh.data.formats.competition import is_submission
from swinmesh.data.formats.description import Description, Origin
from swinmesh.data.formats.folders import is_archive
from swinmesh.data.formats.general import MOST_FOLDERS_TO_TRY
from swinmesh.data.formats.lists import start_of
from swinmesh.data.formats.names import (
    TEST,
    TRAIN,
    VALIDATION,
    WORDS,
    is_list,
    is_parquet,
    split_word,
    words,
)
from swinmesh.data.formats.reader import Reader
from swinmesh.data.formats.refusals import NotAList
from swinmesh.data.formats.survey import Survey
from swinmesh.data.storage.index import Listing
from swinmesh.errors import UserError, first_few

_MOST_LISTS = 30
_ABOUT_SPLITS = {*TRAIN, *VALIDATION, "trainval", "split", "splits", "setid", "fold", "folds"}
_ABOUT_LABELS = "label", "annot", "truth", "solution"
_OTHER_TABLES = ".json", ".mat", ".xls", ".xlsx", ".xml", ".npy", ".pkl", ".lst", ".list"


@dataclass
class Unused:
    reader: Reader
    description: Description
    origins: Mapping[str, Origin]

    def warnings(self, listings: Mapping[str, Listing]) -> list[str]:
        survey = Survey(self.reader, self.description, self.origins, listings)
        passed = survey.covered | survey.places
        passed |= {path.with_suffix(".json") for path in survey.covered if is_list(path.name)}
        ordered = sorted(
            (
                p
                for p in set(survey.files) - passed
                if not (imagenet.is_label_file(p) or is_submission(p))
            ),
            key=lambda path: (len(path.parts), path),
        )
        return [*self._packed(survey, ordered), *self._tables(ordered), *self._images(survey)]

    def _packed(self, survey: Survey, files: list[Path]) -> Iterator[str]:
        spelt = self.description.spelt
        split_kinds = {
            (path.parent, path.suffix) for o in self.origins.values() for path in o.paths
        }

        def may_be_a_split(path: Path) -> bool:
            if not survey.covered.isdisjoint(path.parents):  # A split reports its own archives.
                return path.name == "metadata.parquet"
            return bool(split_word(spelt(path))) or (path.parent, path.suffix) in split_kinds

        packed = [p for p in files if is_archive(p.name) or is_parquet(p.name)]
        packed = [path for path in packed if "_bbox_" not in path.name and may_be_a_split(path)]
        if packed:
            yield (
                f"No split reads {first_few(map(spelt, packed), 3)}. A pattern such as val-*.tar "
                f"reads several as one. To use the first, set {self._keys(Origin((packed[0],)))}"
            )

    def _tables(self, files: list[Path]) -> Iterator[str]:
        spelt, watch = self.description.spelt, self.reader.scan.watch
        usable, doubtful = (
            [],
            [p for p in files if p.suffix.lower() in _OTHER_TABLES and _names_splits_or_labels(p)],
        )
        for path in [path for path in files if is_list(path.name)][:_MOST_LISTS]:
            is_table = path.suffix.lower() != ".txt"
            try:
                usable.append(self._as_list(path))
            except (NotAList, OSError):
                if is_table or _ABOUT_SPLITS.intersection(words(path.stem)):
                    doubtful.append(path)
            except UserError as error:
                if is_table or _names_splits_or_labels(path):
                    yield f"{spelt(watch(path))} is not used. {error}"
        first = {self._split(o): o for o in reversed(usable) if not self._spans_splits(o)}
        if first:
            names = first_few(spelt(watch(origin.paths[0])) for origin in reversed(first.values()))
            keys = self._keys(*first.values())
            yield f"Lists of images lie unused: {names}. To use them, set {keys}"
        if doubtful := [o.paths[0] for o in usable if o not in first.values()] + doubtful:
            yield (
                "These may have labels or splits, and are not used: "
                f"{first_few(spelt(watch(path)) for path in doubtful)}. A split can be a list of "
                "paths and labels: set data.train=LIST data.train_images=FOLDER, and likewise "
                "data.val and data.test."
            )

    def _as_list(self, path: Path) -> Origin:
        if not path.exists():  # It is in an archive, which is not worth unpacking for a warning.
            if path.suffix.lower() == ".txt" and not split_word(path.name):
                raise NotAList
            return Origin((path,))
        scan, base = self.reader.scan, self.description.base
        own = [o for split, o in self.origins.items() if split_word(path.name) in WORDS[split]]
        used = [(*o.images, *o.paths)[0] for o in [*own, *self.origins.values()]]
        grandparent = [path.parent.parent] if path.parent != base else []
        above = [path.parent, *grandparent, base]
        beside = (child for folder in above for child in sorted(folder.glob("[!.]*/")))
        near = dict.fromkeys(p for p in [path.parent, *used, *above, *beside] if p.is_dir())
        origin = Origin((path,), tuple(near)[:MOST_FOLDERS_TO_TRY])
        with scan.holding_warnings():
            return Origin((path,), (start_of(scan, origin, self.reader.data),))

    def _images(self, survey: Survey) -> Iterator[str]:
        spelt, outside = self.description.spelt, {}
        for top, images in survey.images.items():
            if top in survey.places or (top in survey.needed and top != self.description.base):
                yield (
                    f"No list names {'' if survey.is_whole else 'at least '}{len(images):,} of the "
                    f"images in {top}, so they are left out: {first_few(map(spelt, images), 3)}. "
                    "Add them to a list, or make another for data.val or data.test."
                )
            elif top not in survey.needed or len(images) > 2:  # A README may have a picture or two.
                outside[top] = images
        if not outside:
            return
        top, images = next(iter(outside.items()))
        if any(image.parent != self.reader.scan.watch(top) for image in images[:1] + images[-1:]):
            advice = f"If {spelt(top)} has class folders, set {self._keys(Origin((top,)))}"
        else:
            keys = self._keys(Origin((self.description.base / "LIST.csv",), (top,)))
            advice = f"Those in {spelt(top)} need a list of labels, and then {keys}"
        yield f"The images in {first_few(map(spelt, outside))} lie outside every split. {advice}"

    def _keys(self, *origins: Origin) -> str:
        changed = {self._split(origin): origin for origin in origins}
        return self.description.keys({**self.origins, **changed}, self.reader.data)

    def _split(self, origin: Origin) -> str:
        """The split that an unused origin most likely is.

        That is the one that its name suggests, or whose folders it labels, or else a missing one.
        """
        path = origin.paths[0]
        for split, own in self.origins.items():
            if (
                origin.is_list
                and own.paths[0] in path.parents
                and own.paths[0] != self.description.base
            ):
                return split
        if (word := _word(origin)) is None:
            owners = (s for s, o in self.origins.items() if o.paths[0] in origin.images)
            return next(owners, None) or next((s for s in WORDS if s not in self.origins), "test")
        if word in TEST and "val" in self.origins and _word(self.origins["val"]) not in TEST:
            return "test"
        return "train" if word in TRAIN else "val"

    def _spans_splits(self, origin: Origin) -> bool:
        """A list that names no split, and whose paths start above the splits' folders."""
        above = {
            folder
            for own in self.origins.values()
            if not own.is_list
            for folder in own.paths[0].parents
        }
        return (
            _word(origin) is None and "val" in self.origins and not above.isdisjoint(origin.images)
        )


def _word(origin: Origin) -> str | None:
    names = (
        origin.paths[0].name,
        *(place.name for place in origin.images),
        origin.paths[0].parent.name,
    )
    return next(filter(None, map(split_word, names)), None)


def _names_splits_or_labels(path: Path) -> bool:
    """Whether a file's name mentions splits or labels."""
    stem = path.stem.lower()
    return bool(_ABOUT_SPLITS.intersection(words(stem))) or any(w in stem for w in _ABOUT_LABELS)
