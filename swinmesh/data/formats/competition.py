"""Competition datasets, which have a test list without labels and a sample submission."""

from pathlib import Path

from swinmesh.data.formats.columns import is_header
from swinmesh.data.formats.description import Candidates
from swinmesh.data.formats.general import Folder
from swinmesh.data.formats.names import TEST, words
from swinmesh.data.formats.reader import Reader
from swinmesh.data.formats.tables import read_table


def is_submission(path: Path) -> bool:
    return "submission" in "".join(words(path.stem))


def describe(
    reader: Reader, folder: Folder, named: Candidates, understood: set[Path]
) -> Candidates:
    """Treat a test list as unlabelled if it lacks a column of the training list.

    Its other columns, such as `age`, could otherwise be mistaken for the labels.
    """
    named = {w: [o for o in found if not is_submission(o.paths[0])] for w, found in named.items()}
    named = {word: origins for word, origins in named.items() if origins}
    word = next((word for word in TEST if word in named), "")
    pair = [named[w][0] for w in ("train", word) if w in named and named[w][0].is_list]
    if len(pair) < 2 or reader.data.label_column:
        return named
    train, test = (read_table(o.paths[0], reader.data.encoding).first_row() for o in pair)
    if len(test.cells) > 1 and set(test.cells) < set(train.cells) and not is_header(test):
        lacking = next(cell for cell in train.cells if cell not in test.cells)
        named[word][0] = pair[1]._replace(label_column=lacking)
    return named
