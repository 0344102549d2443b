"""The smallest run of this task, which the tests of the engine also use. It has all that carries state or chance."""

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
