"""Time the workloads. `--only NAME` runs a part, and one case takes under ten minutes."""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.suite import CUDA, Job, all_cases
from project.files import write_json, write_text
from project.resources import cores


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=f"Cases: {'; '.join(all_cases())}"
    )
    parser.add_argument("--only", nargs="+", default=[""], help="cases whose names contain one of these")
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10], help="sizes, as multiples of the small input")
    parser.add_argument("--interfaces", nargs="+", choices=["command", "python"], default=["command", "python"])
    parser.add_argument("--steps", type=int, default=100 if CUDA else 30)
    parser.add_argument("--output", type=Path, default=Path("runs/bench"), help="folder for the JSON, table and chart")
    arguments = parser.parse_args()
    hardware = f"{torch.cuda.get_device_name() + ', ' if CUDA else ''}{cores()} CPU cores, torch {torch.__version__}"
    cases = [case for name, case in all_cases().items() if any(part in name for part in arguments.only)]
    if not cases:
        parser.error(f"no case matches. There are: {'; '.join(all_cases())}")
    # The other cases' results stay, so that the suite can be run in parts.
    file, others = arguments.output / "results.json", all_cases().keys() - {case.name for case in cases}
    earlier = json.loads(file.read_text()) if file.exists() else {}
    rows = [row for row in earlier.get("rows", []) if earlier["hardware"] == hardware and row["case"] in others]
    for case in cases:
        for scale in arguments.scales if case.whole else [1]:
            print(f"{case.name}, x{scale}", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                rows += Job(case.name, scale, arguments.steps, Path(folder)).run(arguments.interfaces)
            write_json(file, {"hardware": hardware, "rows": rows})
    rows.sort(key=lambda row: list(all_cases()).index(row["case"]))
    write_text(arguments.output / "results.md", report.table(rows))
    report.chart(rows, hardware, arguments.output / "training.png")
    print(f"\n{hardware}\n\n{report.table(rows)}\n\nSaved in {arguments.output}")


if __name__ == "__main__":
    main()
