"""Finding the images that a user's annotation files name."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from project.data.scan import DiskSpelling, listed, subfolders
from project.data.store.packing import Item, Source
from project.errors import UserError
from project.tasks.grounding.annotations.records import embedded, image_bytes, parquet_rows
from project.tasks.grounding.annotations.tables import Table

_TRIED_NAMES = 20
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # which Label Studio gives an uploaded file


def with_paths_from(folder: Path, table: Table) -> Table:
    """The table with image names that start from `folder`. Its own may start from its folder, or from a usual one."""
    names = list(dict.fromkeys(expression.image for expression in table.expressions))
    home = table.path if table.path.is_dir() else table.path.parent
    words = {table.path.stem.lower(), *re.split(r"[^a-z0-9]+", table.path.stem.lower())}
    parents = [parent for parent in (folder, folder / "images") if parent.is_dir()]
    of_split = [parent / name for parent in parents for name in subfolders(parent) if name.lower() in words]
    is_split_folder = table.path.is_dir() or home.name.lower().startswith(("train", "val", "test"))
    bases = dict.fromkeys([*([home] if is_split_folder and home != folder else []), *parents[:1], home, *of_split])
    bases |= dict.fromkeys([*parents[1:], home / "images"])
    forms: list[Callable[[str], str]] = [str]
    if table.kind != "a table":  # exports keep the paths of the server that they were made on
        forms += [os.path.basename, lambda name: _UPLOAD_PREFIX.sub("", os.path.basename(name))]

    def found(way: tuple[Path, Callable[[str], str]]) -> int:
        base, spelling = way[0], DiskSpelling(way[0])
        return sum(os.path.isfile(base / spelling(way[1](name))) for name in names[:_TRIED_NAMES])

    base, form = max(((base, form) for form in forms for base in bases), key=found)
    if base == folder and form is str:
        return table
    paths = {name: os.path.relpath(base / form(name), folder) for name in names}
    if len(set(paths.values())) < len(paths):
        raise UserError(f"{table.path} names different images that have the same file name. Keep their folders.")
    return table._replace(expressions=[entry._replace(image=paths[entry.image]) for entry in table.expressions])


def embedded_source(root: Path, tables: list[Table]) -> tuple[list[Table], Source]:
    """For parquet files with the images inside: the tables, with images named after their first row, and a source."""
    if outside := [table.path for table in tables if not table.embedded]:
        raise UserError(f"{outside[0]} names image files, and the other files hold their images. Use one kind.")
    names: dict[str, str] = {}
    for expression in (expression for table in tables for expression in table.expressions):
        names.setdefault(expression.image, expression.location.removeprefix(os.path.join(root, "")))

    def items() -> Iterator[Item]:
        pending = dict(names)
        for table in tables:
            for _, row in parquet_rows([table.path], table.embedded):
                content = image_bytes(row[table.embedded]) or b""
                if name := pending.pop(embedded(content).digest, None):
                    yield Item(name, functools.partial(bytes, content))

    files = listed(root, [os.path.relpath(table.path, root) for table in tables])
    source = Source(root, (list(files), tables[0].embedded), files.fingerprint, files.size, len(names), items)
    renamed = ([entry._replace(image=names[entry.image]) for entry in table.expressions] for table in tables)
    return [table._replace(expressions=entries) for table, entries in zip(tables, renamed, strict=True)], source
