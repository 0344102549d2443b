"""Turn what an original program saved into a checkpoint.

Some tasks add options, such as --vocabulary and --planes. To list them: python -m project.convert --task TASK --help
"""

from pathlib import Path

from project.cli import console
from project.cli.flags import check_output, parse_with, peek, program_parser


def main() -> None:
    parser = program_parser("convert", __doc__)
    parser.add_argument("source", type=Path, help="the original's file or folder")
    parser.add_argument("--task", required=True)
    name = peek("--task") or parser.parse_args().task
    from project.engine.checkpoint.loading import task_class

    console.imports_done()
    kind = task_class(name)
    arguments, options = parse_with(parser, kind.convert)
    check_output(arguments.output, [".ckpt"], arguments.overwrite)
    kind.convert(arguments.source, **options).save(arguments.output)
    console.log.info("Wrote %s", arguments.output)


if __name__ == "__main__":
    with console.program():
        main()
