"""Score a checkpoint: `python -m project.evaluate checkpoint=FILE [data.root=FOLDER] [data.split=NAME]`."""

from project.cli.launch import launch

if __name__ == "__main__":
    launch("evaluate")
