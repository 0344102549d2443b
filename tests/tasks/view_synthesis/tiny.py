"""The smallest runs of these tasks, which the tests of the engine also use."""

import shutil
from pathlib import Path

import torch

from tests.support import DataSet, Habits

# 5 batches an epoch, and 7 validation samples, which neither 2 nor 3 devices divide.
_SHARED = [
    "data.demo=35",
    "data.batch_size=6",
    "data.val_batch_size=3",
    "trainer.max_epochs=2",
    "trainer.check_val_every_n_epoch=1",
]
TINY = {
    # Phase 2 starts at step 3, and phase 3 at step 7.
    "view_synthesis": [
        "recipe=view_synthesis/demo",
        *_SHARED,
        "model.planes=2",
        "model.width=0.03",
        "model.backbone_args.channels=[8,8,8,8]",
        "model.phases=[0.3,0.7]",
    ],
    "inpainting": ["recipe=inpainting/demo", *_SHARED, "model.width=2", "model.blocks=1"],
}
REFINE = [
    "recipe=view_synthesis/refine",
    "data.demo=15",
    "data.image_size=64",
    "data.batch_size=2",
    "data.augment=null",
    "model.width=0.25",
    "trainer.max_steps=4",
    "trainer.val_check_interval=4",
    "trainer.precision=32-true",
]
# A square map fits a photo of any shape, and spares the download of a depth model.
_MAP = ["--disparity", str(Path(__file__).with_name("slope.pgm"))]
PREDICT = {"view_synthesis": _MAP, "inpainting": _MAP}


class Scenes(torch.utils.data.Dataset):
    """A square in front of a wall, with a disparity in units of its own."""

    def __len__(self):
        return 23

    def __getitem__(self, index):
        image = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(index)) / 2
        disparity = torch.full((64, 64), 3.0)
        image[0, 20:44, index : index + 24], disparity[20:44, index : index + 24] = 1, 40
        return image, disparity


class Pyramid(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = torch.nn.ModuleList(torch.nn.Conv2d(width, 8, 2, 2) for width in (4, 8, 8, 8, 8))

    def forward(self, x):
        return [x := stage(x).relu() for stage in self.stages]


HABITS = {
    "view_synthesis": Habits(Scenes, Pyramid, {"planes": 3, "l1_weight": 2.0}, {"image_size": [96, 64]}),
    "inpainting": Habits(Scenes, None, {"critic_rate": 0.5}, {"image_size": [96, 64]}),
}


def write_photos_and_maps(root, images):
    for part in ("images", "disparity"):
        (root / part).mkdir()
    for name, (image, _) in images.items():
        image.save(root / f"images/{name}.png")
        shutil.copy(_MAP[1], root / f"disparity/{name}.pgm")


DATA_SETS = dict.fromkeys(TINY, DataSet(write_photos_and_maps, lambda samples: map(samples.name, range(len(samples)))))
