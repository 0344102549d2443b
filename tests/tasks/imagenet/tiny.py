"""The smallest run of this task, which the tests of the engine also use. It has all that carries state or chance."""

import torch

from tests.support import DataSet, Habits

TINY = {
    "imagenet": [
        "recipe=imagenet/demo",
        "data.demo=66",
        "data.batch_size=12",
        "data.val_batch_size=4",
        "data.image_size=16",
        "data.val_resize=16",
        "data.policy=trivial",
        "data.mixup=0.2",
        "data.cutmix=1",
        "data.erasing=0.5",
        "model.backbone_args.channels=[8,8,16,16]",
        "+model.backbone_args.drop_rate=0.1",
        "model.ema=0.9",
        "model.ema_every=2",
        "trainer.max_epochs=2",
    ]
}
PREDICT = {"imagenet": []}


class Photos(torch.utils.data.Dataset):
    classes = ["dark", "light"]

    def __len__(self):
        return 23

    def __getitem__(self, index):
        image = torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(index))
        return (image + index % 2) / 2, index % 2


class Net(torch.nn.Module):
    """Its `view` needs the usual memory layout."""

    def __init__(self):
        super().__init__()
        self.conv, self.last = torch.nn.Conv2d(3, 4, 4, 4), torch.nn.Linear(64, 7)

    def forward(self, images):
        return self.last(self.conv(images).relu().view(len(images), -1))


HABITS = {"imagenet": Habits(Photos, Net, {"smoothing": 0.3, "ema": None}, {"image_size": 24, "val_resize": 24})}


def write_classes(root, images):
    for name, (image, label) in images.items():
        (root / "train" / str(label)).mkdir(parents=True, exist_ok=True)
        image.save(root / f"train/{label}/{name}.png")


DATA_SETS = {"imagenet": DataSet(write_classes, lambda samples: map(samples.path, range(len(samples))))}
