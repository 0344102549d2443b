"""The smallest run of this task, which the tests of the engine also use."""

import shapely
import torch

from project.tasks.polygon import collate
from tests.support import DataSet, Habits

# 75 training tiles make 6 batches an epoch, and 25 validation tiles make 7, which neither 2 nor 3 devices divide.
TINY = {
    "polygon": [
        "recipe=polygon/demo",
        "data.demo=3",
        "data.image_size=32",
        "data.overlap=8",
        "data.batch_size=12",
        "data.val_batch_size=4",
        "data.augment=null",
        "model.backbone_args={channels:[4,8,8,16]}",
        "model.slots=8",
        "model.width=16",
        "model.layers=1",
        "model.feedforward=16",
        "model.dropout=0.1",
        "model.score_widths=[8,8]",
        "trainer.max_epochs=2",
        "trainer.check_val_every_n_epoch=1",
    ]
}
PREDICT = {"polygon": []}


class Roofs(torch.utils.data.Dataset):
    """Tiles with up to two buildings: one a shapely polygon, and one an array of vertices."""

    def __len__(self):
        return 23

    def __getitem__(self, index):
        image = torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(index)) / 2
        shapes = [shapely.box(2, 3, 12 + index % 5, 14), torch.tensor([[18, 18], [30, 18], [30, 30], [18, 30]])]
        image[:, 3:14, 2 : 12 + index % 5] += 0.5 * (index % 3 > 0)
        image[:, 18:30, 18:30] += 0.5 * (index % 3 > 1)
        return image, shapes[: index % 3]


def backbone():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU())


HABITS = {"polygon": Habits(Roofs, backbone, {"link_weight": 2.0, "min_area": 9.0}, {"image_size": 40}, collate)}


def write_scenes(root, images):
    for name, (image, label) in images.items():
        image.save(root / f"{name}.png")
        (root / f"{name}.geojson").write_text(shapely.to_geojson(shapely.box(8, 8, 18, 18 + label)))


def scene_files(samples):
    return [samples.scenes[scene]["name"] for scene in samples.column("scene")]


DATA_SETS = {"polygon": DataSet(write_scenes, scene_files)}
