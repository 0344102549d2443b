"""The smallest run of this task, which the tests of the engine also use."""

from tests.support import DataSet, Habits
from tests.tasks.imagenet.tiny import Net, Photos, write_classes

# 5 batches an epoch, and 13 validation samples, which neither 2 nor 3 devices divide.
TINY = {
    "simclr": [
        "recipe=simclr/demo",
        "data.demo=66",
        "data.batch_size=12",
        "data.val_batch_size=4",
        "data.image_size=16",
        "model.backbone_args.channels=[8,8,16,16]",
        "model.score_untrained=false",
        "trainer.max_epochs=2",
        "trainer.check_val_every_n_epoch=1",
    ]
}
PREDICT = {"simclr": []}
HABITS = {"simclr": Habits(Photos, Net, {"temperature": 0.3}, {"image_size": 24})}
DATA_SETS = {"simclr": DataSet(write_classes, lambda samples: map(samples.crops.pack.path, samples.pairs[:, 0]))}
