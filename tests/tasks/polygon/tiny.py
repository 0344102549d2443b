"""The smallest run of this task, which the tests of the engine also use."""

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
