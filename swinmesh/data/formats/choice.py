"""For each split, the first of its possible origins that has labelled images."""

from swinmesh.data.formats.description import Description, Origin
from swinmesh.data.formats.folders import is_archive
from swinmesh.data.formats.names import TEST, WORDS, is_parquet
from swinmesh.data.formats.reader import Read, Reader
from swinmesh.data.formats.refusals import NoImages, NotAList, Unlabelled
from swinmesh.data.settings import SPLITS
from swinmesh.data.storage.index import Listing
from swinmesh.errors import InputFailed, UserError


class Choice:
    def __init__(self, reader: Reader, description: Description) -> None:
        self.listings: dict[str, Listing] = {}
        self._reader, self._description, self._scan = reader, description, reader.scan
        self._origins: dict[str, Origin] = {}
        words = {split: (split,) for split in SPLITS} if reader.data.names_splits else WORDS
        words = words | {"val": tuple(word for word in words["val"] if word not in TEST)}
        self._words = {s: [w for w in words[s] if w in description.splits] for s in SPLITS}
        """For each split, the names (such as "val" or "test") that are still candidates."""
        for first, *others in description.splits.values():
            if first.paths[0].is_dir():  # The folder is most likely these archives, unpacked.
                description.understood.update(
                    p for o in others for p in o.paths if is_archive(p.name)
                )

    def make(self) -> None:
        wanted = self._reader.wanted
        if "val" in wanted:
            self._choose("val")
        if "test" in wanted or ("val" in wanted and not self.listings):
            self._choose("test")
        if "train" in wanted or ("val" in wanted and not self.listings):
            self._choose("train")

    def origins(self) -> dict[str, Origin]:
        """The origins that were read, and the most likely one for each other split."""
        likeliest = {
            split: self._reader.probe(self._description.splits[words[0]][0], split)
            for split, words in self._words.items()
            if words and split not in self._origins
        }
        return self._origins | likeliest

    def has_table(self, split: str) -> bool:
        """Whether any candidate for the split is a list or a Parquet file."""
        splits = self._description.splits
        origins = (o for word in (split, *WORDS[split]) for o in splits.get(word, ()))
        return any(origin.is_list or is_parquet(origin.paths[0].name) for origin in origins)

    def _choose(self, split: str) -> None:
        words = self._words[split]
        while words:
            origins = self._description.splits[words[0]]
            try:
                return self._take_first(split, origins)
            except NoImages as error:
                if self._reader.data.names_splits:
                    raise
                self._scan.warnings.append(str(error))
            except UserError as error:
                if not self._can_go_without(split, error):
                    raise
                self._scan.warnings.append(f"The test split is not used. {error}")
                self._description.understood.update(p for o in origins for p in o.paths)
            words.pop(0)

    def _can_go_without(self, split: str, error: UserError) -> bool:
        """Whether an unreadable test split only deserves a warning.

        It does if it is not the split being scored, or if it has no labels, as in competitions, and
        validation images can be held out of the training split.
        """
        if split != "test" or "val" not in self._reader.wanted or isinstance(error, InputFailed):
            return False
        return "val" in self.listings or (
            isinstance(error, Unlabelled) and bool(self._words["train"])
        )

    def _take_first(self, split: str, origins: list[Origin]) -> None:
        for number, origin in enumerate(origins, 1):
            later = origins[number:]
            try:
                read = self._reader.read(origin, split)
                listing = self._reader.listing(read, split)
            except (NoImages, NotAList, Unlabelled) as error:
                if not later or (origin.is_list and all(other.is_list for other in later)):
                    raise
                if origin.is_list:
                    self._scan.warnings.append(f"{origin.paths[0].name} is not used. {error}")
                    self._description.understood.add(origin.paths[0])
                continue
            self._check_all_parts_are_used(origin, read)
            self._scan.warnings += read.warnings
            self._origins[split], self.listings[split] = read.origin, listing
            return

    def _check_all_parts_are_used(self, origin: Origin, read: Read) -> None:
        description, data = self._description, self._reader.data
        users = sum(origin in origins for origins in description.splits.values())
        if users < len(read.parts) and not data.names_splits:
            every = {split: read.origin for split in SPLITS if read.part(split)}
            raise UserError(
                f"{origin.paths[0]} has a column of splits. To use it, set "
                f"{description.keys(every, data)}"
            )
