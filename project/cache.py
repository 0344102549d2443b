"""List what the cache holds, or clear it. Whatever is removed is built again when it is needed."""

import argparse
import time

from project.cli import console
from project.data.store import cache


def main() -> None:
    parser = argparse.ArgumentParser("python -m project.cache", description=__doc__)
    parser.add_argument("action", nargs="?", default="list", choices=["list", "clear"])
    if parser.parse_args().action == "clear":
        removed = cache.evict(limit=-1)
        console.log.info(f"Removed {len(removed):,} entries, {sum(entry.size for entry in removed) / 1e6:,.1f} MB.")
        if kept := cache.entries():
            console.log.info(f"{len(kept):,} entries are in use, and stay.")
        return
    entries = cache.entries()
    for entry in reversed(entries):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)) if entry.last_used else "damaged"
        console.log.info(f"{entry.size / 1e6:12,.1f} MB  {used:16}  {entry.kind:10} {entry.source or ''}".rstrip())
    total = sum(entry.size for entry in entries)
    console.log.info(
        f"{cache.cache_root()} holds {total / 1e9:,.2f} GB, of at most {cache.size_limit() / 1e9:,.0f} GB."
    )


if __name__ == "__main__":
    with console.program():
        main()
