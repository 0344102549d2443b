"""Write a checkpoint's network as .safetensors, or as .onnx with a free batch size."""

from project.cli import console
from project.cli.flags import check_output, program_parser


def main() -> None:
    parser = program_parser("export", __doc__)
    parser.add_argument("checkpoint", help="a .ckpt file or a run folder")
    arguments = parser.parse_args()
    check_output(arguments.output, [".safetensors", ".onnx"], arguments.overwrite)
    from project.engine.checkpoint.export import export_onnx, export_safetensors, onnx_paths
    from project.engine.checkpoint.loading import load_task

    console.imports_done()
    task = load_task(arguments.checkpoint, "cpu")
    onnx = arguments.output.suffix.lower() == ".onnx"
    paths = list(onnx_paths(task, arguments.output).values()) if onnx else [arguments.output]
    for path in paths:
        check_output(path, (), arguments.overwrite)
    (export_onnx if onnx else export_safetensors)(task, arguments.output)
    console.log.info("Wrote %s", ", ".join(map(str, paths)))


if __name__ == "__main__":
    with console.program():
        main()
