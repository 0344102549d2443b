"""Apply a checkpoint to images.

The checkpoint comes first. Its task adds options, such as --phrase, --disparity and --draw.
To list them: python -m project.predict CHECKPOINT --help
"""

import sys
from pathlib import Path

from project.cli import console
from project.cli.flags import check_output, parse_with, peek, program_parser
from project.errors import UserError
from project.files import keeping_existing_files


def main() -> None:
    parser = program_parser("predict", __doc__)
    parser.add_argument("checkpoint", help="a .ckpt file or a run folder; or, for embeddings, a timm name")
    parser.add_argument("inputs", nargs="+", help="files or folders")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    parser.add_argument(
        "--precision", default="auto", choices=["auto", "32", "bf16", "16"], help="auto is bf16 on a GPU, 32 on a CPU"
    )
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        source = parser.parse_known_intermixed_args()[0].checkpoint
    else:
        source = sys.argv[1]
    from project.engine.checkpoint.loading import load_task
    from project.engine.devices import limit_threads

    console.imports_done()
    limit_threads()
    task = load_task(source, peek("--device") or "auto")
    arguments, options = parse_with(parser, task.predict_to, *filter(None, [getattr(task, "predict", None)]))
    if arguments.checkpoint != source:
        raise UserError("Put the checkpoint first, before any option.")
    if arguments.output.resolve() in {Path(name).resolve() for name in arguments.inputs}:
        raise UserError(f"{arguments.output} is an input. Choose another --output.")
    check_output(arguments.output, task.outputs, arguments.overwrite)
    task.predict_precision = arguments.precision
    if task.trained_on and task.trained_on["arguments"].get("root", "a Dataset") is None:
        console.log.info(
            "This checkpoint is a demo's. It knows only generated scenes: train on your own data to use it."
        )
    with keeping_existing_files(not arguments.overwrite):
        task.predict_to(arguments.inputs, arguments.output, **options)
    console.log.info("Wrote %s", arguments.output)


if __name__ == "__main__":
    with console.program():
        main()
